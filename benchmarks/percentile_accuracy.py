"""The worst errors of p50, p99 and p99.9, from the report and from a real Prometheus.

Two workers serve requests of known durations, on a fake clock. Each shape of distribution is tried
at many scales, as a model of its own. The exact percentile is the duration of the nearest rank.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from math import ceil

from measure import verdict
from servers import free_port, prometheus
from stepwatch import configure, request
from stepwatch._monitoring.queries import shipped
from stepwatch._report.read.reader import LineReader
from stepwatch._report.read.sources import url_lines
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import FakeClock

QUANTILES = (0.5, 0.99, 0.999)
REQUESTS, WORKERS = 5001, 2  # With an odd count, no percentile falls between two requests.
SCALES = [7e-6, 0.11, 0.24, *(1e-4 * 1.9**power for power in range(21))]  # up to 38 seconds
SHAPES = {
    "constant": lambda chance: 1.0,
    "log-normal": lambda chance: chance.lognormvariate(0, 0.7),
    "two humps": lambda chance: (10 if chance.random() < 0.05 else 1) * chance.gauss(1, 0.1),
}
# The most that the buckets allow: a whole one in Prometheus, and half of one in the report.
TARGETS = {"report": 0.011, "native": 0.022, "classic, 10 ms to 10 s": 0.5}
DURATION = "stepwatch_request_duration_seconds"


def work(clock, durations, worker):
    for model, all_seconds in durations.items():
        for seconds in all_seconds[worker::WORKERS]:
            with request(model_name=model):
                clock.advance(seconds)


def from_report(url):
    """The report shows p50, p95 and p99. Here its reader is asked for these three instead."""
    reader = LineReader()
    reader.read(url, url_lines(url, token=None, timeout=10))
    return {
        (traffic.model[0], quantile): traffic.total.quantile(quantile)
        for traffic in reader.traffic()
        for quantile in QUANTILES
    }


def from_prometheus(address, *, native):
    """Ask as the dashboard does."""
    flags = ["--enable-feature=native-histograms"] * native
    with tempfile.TemporaryDirectory() as folder, prometheus(folder, address, *flags) as query:
        deadline = time.monotonic() + 60
        while not query("up == 1"):
            assert time.monotonic() < deadline, "Prometheus made no scrape"
            time.sleep(0.2)
        buckets = f"sum by (model_name, le) (rate({DURATION}_bucket[5m]))"
        return {
            (series["metric"]["model_name"], quantile): float(series["value"][1])
            for quantile in QUANTILES
            for series in query(
                shipped(f"histogram_quantile({quantile}, {buckets})", native=native)
            )
        }


def main():
    chance, clock, address = random.Random(0), FakeClock(), f"127.0.0.1:{free_port()}"
    durations = {
        f"{shape} {scale}": sorted(scale * draw(chance) for _ in range(REQUESTS))
        for shape, draw in SHAPES.items()
        for scale in SCALES
    }
    exporters = [PrometheusExporter(native_histograms=True)]
    with configure(exporters=exporters, clock=clock, metrics_address=address):
        for worker in range(WORKERS):
            arguments = clock, durations, worker
            process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            process.start(), process.join()
        found = {
            "report": from_report(f"http://{address}/metrics"),
            "native": from_prometheus(address, native=True),
            "classic": from_prometheus(address, native=False),
        }

    def worst_error(source, shape, quantile):
        reader, _, limited = source.partition(", ")
        exact = {model: each[ceil(quantile * REQUESTS) - 1] for model, each in durations.items()}
        return max(
            abs(found[reader][model, quantile] / seconds - 1)
            for model, seconds in exact.items()
            if model.startswith(shape) and (not limited or 0.01 < seconds <= 10)
        )

    sources = [*TARGETS, "classic"]
    errors = {
        (shape, quantile): [worst_error(source, shape, quantile) for source in sources]
        for shape in SHAPES
        for quantile in QUANTILES
    }
    print(" " * 17, *(f"{source:>22}" for source in sources))
    for (shape, quantile), row in errors.items():
        print(f"{shape:<11} p{100 * quantile:<4g}", *(f"{error:>22.2%}" for error in row))
    worst = dict(zip(sources, map(max, *errors.values()), strict=True))
    met = [verdict(f"Worst error, {name}", worst[name], TARGETS[name]) for name in TARGETS]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
