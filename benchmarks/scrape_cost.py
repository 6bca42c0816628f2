"""A scrape of 1,000 histogram series from 4 workers, also after 100 restarts, and one of 10,000."""

import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import apps  # noqa: F401  # Sets prometheus-client's multi-process mode up.
from measure import verdict

# isort: split
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from stepwatch import DimensionSchema, configure, step
from stepwatch._core.catalog import DEFAULT_BUCKETS
from stepwatch._scrape.formats import choose_format
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import FakeClock

MODELS, STEPS, WORKERS = 100, 10, 4
SAMPLES = 50  # for each series and worker. They decide how many exponential buckets are in use.
LIMITS = {"text": 0.06, "native": 0.15}
PROTOBUF = (
    "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"
)
LABELS = ["model_name", "model_version", "hostname", "step"]
FORK = multiprocessing.get_context("fork")


class Server:
    """A recorder with the default buckets, and workers that have each run every step."""

    def __init__(self, folder, steps, *, with_peer):
        os.environ["STEPWATCH_DIR"] = self.folder = folder
        self.steps, self.clock, self.seeds = steps, FakeClock(), iter(range(1000))
        exporter = PrometheusExporter(native_histograms=True, registry=None)
        schema = DimensionSchema(max_series=MODELS * steps)
        configure(exporters=[exporter], clock=self.clock, schema=schema)
        self.workers = [self.start_worker(SAMPLES, with_peer) for _ in range(WORKERS)]
        native = choose_format(PROTOBUF, openmetrics=False, protobuf=True)
        self.scrapes = {"text": exporter.render, "native": partial(exporter._render, native)}

    def work(self, ready, seed, samples, with_peer):
        peer = Histogram("step_seconds", "Steps.", LABELS, buckets=DEFAULT_BUCKETS, registry=None)
        chance = random.Random(seed)
        for model in range(MODELS):
            for name in range(self.steps):
                for _ in range(samples):
                    seconds = 0.002 * 2 ** (name % 10) * chance.lognormvariate(0, 0.5)
                    with step(f"step{name}", model_name=f"model{model}"):
                        self.clock.advance(seconds)
                if with_peer:  # It stores every bucket from the first sample on.
                    peer.labels(f"model{model}", "default", "host", f"step{name}").observe(seconds)
        ready.set()
        time.sleep(900)

    def start_worker(self, samples, with_peer):
        arguments = (ready := FORK.Event()), next(self.seeds), samples, with_peer
        worker = FORK.Process(target=self.work, args=arguments, daemon=True)
        worker.start()
        ready.wait()
        return worker

    def restart_workers(self, count):
        """Only the workers that stay get all the samples, which saves minutes."""
        for left in reversed(range(count)):
            self.workers[0].kill(), self.workers.pop(0).join()
            samples = SAMPLES if left < WORKERS else 1
            self.workers.append(self.start_worker(samples, with_peer=False))

    def print_sizes(self):
        files = sum(file.stat().st_size for file in Path(self.folder).iterdir())
        print(f"  The workers' files: {files / 2**20:.1f} MiB")
        for name in self.scrapes:
            in_a_child(self.print_first_scrape, name)

    def print_first_scrape(self, name):
        before, began = peak_memory(), time.process_time()
        size = len(self.scrapes[name]())
        print(
            f"  A process's first {name} scrape: {(time.process_time() - began) * 1e3:.0f} ms, "
            f"{peak_memory() - before:.0f} MiB more memory, a page of {size / 2**20:.1f} MiB"
        )


def peak_memory():
    """Return the most MiB that this process has had resident. Linux counts it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_child(function, *arguments):
    """Memory that an earlier scrape has freed would hide what the next one takes."""
    child = FORK.Process(target=function, args=arguments)
    child.start(), child.join()
    assert child.exitcode == 0


def race(scrapes, steps, rounds):
    """Return the median CPU seconds of each scrape, taken in turn."""
    times = {name: [] for name in scrapes}
    for _ in range(rounds):
        for name, scrape in scrapes.items():
            began = time.process_time()
            body = scrape()
            times[name].append(time.process_time() - began)
            # The native page has a step's label once for its histogram and once for a counter.
            mark, each = (b"\n\x04step\x12", 2) if name == "native" else (b'le="+Inf"', 1)
            assert body.count(mark) >= MODELS * steps * each, name
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    print(" ", ", ".join(f"{name}: {seconds * 1e3:.0f} ms" for name, seconds in medians.items()))
    return medians


def beside_the_peer(folder):
    server, met = Server(folder, STEPS, with_peer=True), True
    MultiProcessCollector(registry := CollectorRegistry())
    print(f"{MODELS * STEPS:,} series")
    server.print_sizes()
    # The peer keeps its first four files throughout. With restarts it would only get slower.
    for restarts in (0, 100):
        print(f"After {restarts} restarts")
        server.restart_workers(restarts)
        times = race({**server.scrapes, "peer": partial(generate_latest, registry)}, STEPS, 9)
        for name, limit in LIMITS.items():
            met &= verdict(f"  {name} / prometheus-client's", times[name] / times["peer"], limit)
    return met


def at_ten_times(folder):
    server = Server(folder, 10 * STEPS, with_peer=False)
    print(f"{10 * MODELS * STEPS:,} series")
    server.print_sizes()
    race(server.scrapes, 10 * STEPS, 5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        in_a_child(at_ten_times, f"{scratch}/ten-times")
        all_met = beside_the_peer(f"{scratch}/usual")
    sys.exit(not all_met)
