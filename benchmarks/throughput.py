"""Throughput and p99 under one uvicorn worker, for the bare app, Stepwatch and the peers."""

import os
import statistics

import apps
from servers import uvicorn, wrk

ROUNDS, SECONDS, CONNECTIONS = 5, 4, 16
SCRIPT = """
wrk.method, wrk.body = "POST", "{}"
function done(summary, latency)
  print(summary.requests / summary.duration * 1e6, latency:percentile(99), summary.errors.status)
end
"""


def contender():
    return apps.CONTENDERS[os.environ["CONTENDER"]]()


def load(url, seconds):
    with wrk(url + apps.PATH, SCRIPT, seconds, CONNECTIONS) as process:
        rate, p99, failed = map(float, process.communicate()[0].split()[-3:])
    assert not failed
    return rate, p99 / 1000


def main():
    results = {name: [] for name in apps.CONTENDERS}
    for _ in range(ROUNDS):
        for name, found in results.items():
            with uvicorn("throughput:contender", env={"CONTENDER": name}) as (_, url):
                load(url, 1)
                found.append(load(url, SECONDS))
    medians = {
        name: list(map(statistics.median, zip(*found, strict=True)))
        for name, found in results.items()
    }
    for name, (rate, p99) in medians.items():
        share = rate / medians["bare"][0]
        print(f"{name:36}{rate:8.0f} requests/s{share:6.2f} of bare   p99 {p99:5.1f} ms")


if __name__ == "__main__":
    main()
