"""A scrape of 1,000 histogram series from 4 workers, before and after 100 restarts."""

import multiprocessing
import statistics
import sys
import time

import apps  # noqa: F401  # Sets prometheus-client's multi-process mode up.
from measure import verdict

# isort: split
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from stepwatch import configure, step
from stepwatch.exporters import PrometheusExporter

MODELS, STEPS, WORKERS = 100, 10, 4
# Both sides get the same bounds: Stepwatch's 25 default ones.
BUCKETS = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, *Histogram.DEFAULT_BUCKETS[:-1]]
BUCKETS += [15, 30, 60, 120, 300, 600]
LABELS = ["model_name", "model_version", "hostname", "step"]
FORK = multiprocessing.get_context("fork")


def work(ready, with_peer):
    peer = Histogram("step_seconds", "Steps.", LABELS, buckets=BUCKETS, registry=None)
    for model in range(MODELS):
        for name in range(STEPS):
            with step(f"step{name}", model_name=f"model{model}"):
                if with_peer:
                    peer.labels(f"model{model}", "default", "host", f"step{name}").observe(0.01)
    ready.set()
    time.sleep(600)


def start(with_peer):
    worker = FORK.Process(target=work, args=(ready := FORK.Event(), with_peer), daemon=True)
    worker.start()
    ready.wait()
    return worker


def race(exporter, registry):
    """Return the median seconds of each side's scrape, taken in turn."""
    times = {exporter.render: [], lambda: generate_latest(registry): []}
    for _ in range(15):
        for scrape, taken in times.items():
            began = time.perf_counter()
            text = scrape()
            taken.append(time.perf_counter() - began)
            assert text.count(b'le="+Inf"') == MODELS * STEPS
    return [statistics.median(taken) for taken in times.values()]


def main():
    exporter, registry = PrometheusExporter(buckets=BUCKETS, registry=None), CollectorRegistry()
    configure(exporters=[exporter])
    MultiProcessCollector(registry)
    workers, met = [start(with_peer=True) for _ in range(WORKERS)], True
    # The peer keeps its first four files throughout. With restarts it would only get slower.
    for restarts, so_far in [(0, 0), (10, 10), (90, 100)]:
        for _ in range(restarts):
            workers[0].kill(), workers.pop(0).join()
            workers.append(start(with_peer=False))
        ours, peer = race(exporter, registry)
        print(
            f"After {so_far} restarts: {ours * 1e3:.1f} ms; prometheus-client: {peer * 1e3:.0f} ms"
        )
        met &= verdict("Scrape / prometheus-client's", ours / peer, 0.10)
    return met


if __name__ == "__main__":
    sys.exit(not main())
