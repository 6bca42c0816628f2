"""How often `stepwatch compare` fails like with like, and how often it catches a 20% slowdown.

python benchmarks/compare_errors.py [RUNS [SHAPE]...]

Each run has 500 simulated requests, which are read as a log and as a scrape. Reading takes most of
the time, so each run is compared with several others. All is seeded.
"""

import heapq
import math
import random
import sys
from collections import Counter

from stepwatch import Recorder, enqueue, step
from stepwatch._report.compare.limits import check_comparisons
from stepwatch._report.compare.pairing import pair
from stepwatch._report.compare.verdict import find_change_verdict
from stepwatch._report.model.limit import parse_limit
from stepwatch._report.read.reader import LineReader
from stepwatch._report.read.scrape import ACCEPT
from stepwatch._scrape.formats import choose_format
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import FakeClock

REQUESTS, SLOWDOWN, SECONDS = 500, 1.2, 0.03
STATISTICS = ("mean", "p50", "p95", "p99")
CAUGHT_BY = ("mean>+5%", "p50>+5%", "p95>+5%", "predict.mean>+5%")

# A shape takes a source of chance and a factor on the step's time. It yields each request's wait
# in a queue, and its time in the step.


def independent(draw):
    return lambda chance, factor: ((0.0, factor * draw(chance)) for _ in range(REQUESTS))


def log_normal(sigma):
    return lambda chance: SECONDS * chance.lognormvariate(-(sigma**2) / 2, sigma)


def two_humps(slow_share):
    return lambda chance: log_normal(0.1)(chance) * (5 if chance.random() < slow_share else 1)


def exponential(chance):
    return chance.expovariate(1 / SECONDS)


def wandering(chance, factor):
    """The logarithm is AR(1), with a correlation of 0.9 between neighbours."""
    level = chance.gauss(0, 1)
    for _ in range(REQUESTS):
        level = 0.9 * level + math.sqrt(1 - 0.9**2) * chance.gauss(0, 1)
        yield 0.0, factor * SECONDS * math.exp(0.25 * level)


def stalls(chance, factor):
    """One request in 200 starts a stall, which adds 60 ms to it and to the next seven."""
    stalled = 0
    for _ in range(REQUESTS):
        stalled = 8 if chance.random() < 0.005 else stalled - 1
        yield 0.0, factor * (log_normal(0.2)(chance) + 0.06 * (stalled > 0))


def queue(load, draw, workers=1):
    """Requests arrive at random, and wait their turn. The first 500 only fill the queue."""

    def shape(chance, factor):
        now, free_at = 0.0, [0.0] * workers
        for index in range(2 * REQUESTS):
            now += chance.expovariate(load * workers / SECONDS)
            start, seconds = max(now, heapq.heappop(free_at)), factor * draw(chance)
            heapq.heappush(free_at, start + seconds)
            if index >= REQUESTS:
                yield start - now, seconds

    return shape


def eight_clients(chance, factor):
    """Each sends its next request at once, so each request waits for seven others."""
    times = [factor * log_normal(0.25)(chance) for _ in range(REQUESTS + 7)]
    return ((sum(times[at : at + 7]), times[at + 7]) for at in range(REQUESTS))


SHAPES = {
    "log-normal, sigma 0.25": independent(log_normal(0.25)),
    "log-normal, sigma 0.5": independent(log_normal(0.5)),
    "log-normal, sigma 1": independent(log_normal(1)),
    "Pareto, alpha 1.5": independent(lambda chance: SECONDS / 3 * chance.paretovariate(1.5)),
    "two humps, 20% slow": independent(two_humps(0.2)),
    "two humps, 5% slow": independent(two_humps(0.05)),
    "wandering": wandering,
    "stalls": stalls,
    "8 clients, 1 worker": eight_clients,
    "M/M/1, load 0.5": queue(0.5, exponential),
    "M/M/1, load 0.8": queue(0.8, exponential),
    "M/G/1, load 0.8": queue(0.8, log_normal(0.25)),
    "M/G/4, load 0.8": queue(0.8, log_normal(0.25), workers=4),
}
# The least % of slowdowns that the best limit must catch, from a log and from a scrape.
LEAST_CAUGHT = {
    "log-normal, sigma 0.25": (98, 95),
    "log-normal, sigma 0.5": (93, 0),
    "log-normal, sigma 1": (26, 0),
    "Pareto, alpha 1.5": (87, 0),
    "two humps, 20% slow": (98, 98),
    "two humps, 5% slow": (98, 98),
    "wandering": (21, 70),
    "stalls": (92, 33),
    "8 clients, 1 worker": (98, 98),
    "M/M/1, load 0.5": (57, 0),
    "M/M/1, load 0.8": (57, 61),
    "M/G/1, load 0.8": (98, 71),
    "M/G/4, load 0.8": (98, 88),
}


def as_log(requests):
    return (
        f"requestId: id, preprocess_ms: 0, explain_ms: 0, predict_ms: {seconds * 1000:.4f}, "
        f"postprocess_ms: 0, total_ms: {(wait + seconds) * 1000 + 0.001:.4f}, before_steps_ms: 0, "
        f"queue_ms: {wait * 1000:.4f}, model_name: m, model_version: 1, outcome: ok"
        for wait, seconds in requests
    )


def as_scrape(requests):
    clock, exporter = FakeClock(), PrometheusExporter(registry=None, kserve_names=False)
    with Recorder(exporters=[exporter], clock=clock) as recorder:
        for wait, seconds in requests:
            with recorder.request(model_name="m"):
                ticket = enqueue()
                clock.advance(wait)
                ticket.close()
                with step("predict"):
                    clock.advance(seconds)
        text = exporter._render(choose_format(ACCEPT, openmetrics=False))
    return text.decode().splitlines()


def runs(shape, write, factor, count):
    """Return the traffic of so many runs."""
    chance, found = random.Random(factor), []
    for _ in range(count):
        reader = LineReader()
        reader.read("run", write(SHAPES[shape](chance, factor)))
        found.append(reader.traffic())
    return found


def compared(before, after, partners):
    """Yield the comparisons of each earlier run with so many of the later ones."""
    for index, run in enumerate(before):
        for offset in range(1, partners + 1):
            yield pair(run, after[(index + offset) % len(after)]).comparisons


def fails(comparisons, *limits):
    checks = check_comparisons(list(map(parse_limit, limits)), comparisons)
    return any(check.result == "failed" for check in checks)


def false_alarms(usual, partners=10):
    """Return the share of like comparisons that fail four limits of +5%, or of +0%, or differ."""
    found = Counter()
    for comparisons in compared(usual, usual, partners):
        if fails(comparisons, *(f"{each}>+0%" for each in STATISTICS)):
            found["+0%"] += 1
            found["+5%"] += fails(comparisons, *(f"{each}>+5%" for each in STATISTICS))
        found["verdict"] += find_change_verdict(comparisons[0]).result != "no_clear_change"
    return {name: found[name] / (len(usual) * partners) for name in ("+5%", "+0%", "verdict")}


def catches(usual, slow, partners=4):
    """Return the share of slowdowns that each of `CAUGHT_BY` catches by itself."""
    found = Counter()
    for comparisons in compared(usual, slow, partners):
        found.update(limit for limit in CAUGHT_BY if fails(comparisons, limit))
    return {limit: found[limit] / (len(usual) * partners) for limit in CAUGHT_BY}


def main(count=50, *shapes):
    count, missed = int(count), []
    print(f"In %: of {count * 10} like comparisons, those with a false alarm; then, of {count * 4}")
    print("slowdowns, those that each limit catches.\n")
    print(f"{'':31}", *(f"{each:>8}" for each in ("+5%", "+0%", "verdict", *CAUGHT_BY)))
    for shape in shapes or SHAPES:
        from_log, from_scrape = LEAST_CAUGHT[shape]
        for source, write, least in (("log", as_log, from_log), ("scrape", as_scrape, from_scrape)):
            usual, slow = (runs(shape, write, factor, count) for factor in (1, SLOWDOWN))
            alarms, caught = false_alarms(usual), catches(usual, slow)
            shares = (f"{100 * each:8.1f}" for each in (alarms | caught).values())
            print(f"{shape:24}{source:7}", *shares, flush=True)
            if alarms["+5%"] > 0.01:
                missed.append(f"over 1% false failures, from a {source}: {shape}")
            if 100 * max(caught.values()) < least:
                missed.append(f"no limit catches {least}%, from a {source}: {shape}")
    print(*(f"\nMISSED: {each}" for each in missed), sep="")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
