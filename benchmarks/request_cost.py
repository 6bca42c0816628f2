"""The time added to a request with three async steps, in several shapes, and to one step alone."""

import itertools
import statistics
import sys
from functools import partial

import apps
from measure import added, interleaved, post, verdict
from stepwatch.exporters import PrometheusExporter


class DoesNothing:
    def on_request(self, record):
        pass


def compare(title, target, *, shape=None, paths=None, **options):
    """Print what Stepwatch and the peer stack add to one shape of request. Returns the verdict."""
    shape, paths = shape or {}, paths or itertools.repeat(apps.PATH)
    built = {
        "bare": apps.build(**shape),
        "ours": apps.stepwatch(shape, **options),
        "peers": apps.peer_stack(**shape),
    }
    jobs = {name: lambda app=app: post(app, next(paths)) for name, app in built.items()}
    times = interleaved(jobs, rounds=100, calls=200)
    ours, peers = added(times, "ours"), added(times, "peers")
    return verdict(f"{title}, {ours * 1e6:.1f} µs to {peers * 1e6:.1f}", ours / peers, target)


def shapes():
    print("Stepwatch to the peer stack, on the same shape:")
    return [
        compare("Flat steps", 0.55),
        compare("Nested steps", 0.60, shape={"nested": True}),
        compare(
            "A new path each time",
            0.70,
            shape={"route": "/jobs/{job}/predict"},
            paths=map("/jobs/{}/predict".format, itertools.count()),
            model_name="resnet",
        ),
        compare("A second exporter", 0.54, exporters=[PrometheusExporter(), DoesNothing()]),
    ]


def one_step():
    # Outside a request, so that each call includes writing to the histogram.
    apps.stepwatch()
    makers = {"bare": apps.plain_step, "ours": apps.our_step, "peer": apps.peer_step}
    steps = {name: partial(make("predict"), b"") for name, make in makers.items()}
    times = interleaved(steps, rounds=100, calls=2000)
    ours, peer = added(times, "ours"), added(times, "peer")
    title = f"One step to a prometheus-client timer, {ours * 1e6:.2f} µs to {peer * 1e6:.2f}"
    return verdict(title, ours / peer, 0.80)


def each_peer():
    built = {name: build() for name, build in apps.CONTENDERS.items()}
    jobs = {name: partial(post, app, apps.PATH) for name, app in built.items()}
    times = interleaved(jobs, calls=100)
    print(f"A bare request takes {statistics.median(times['bare']) * 1e6:.1f} µs. Added to it:")
    for name in list(built)[1:]:
        cost, stack = added(times, name), added(times, "peer stack")
        print(f"  {name:36}{cost * 1e6:7.1f} µs{cost / stack:7.2f} of the peer stack")


if __name__ == "__main__":
    met = [*shapes(), one_step()]
    each_peer()
    sys.exit(not all(met))
