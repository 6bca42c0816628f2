"""The time added to a request with three async steps, and to one step alone."""

import statistics
import sys
from functools import partial

import apps
from measure import added, interleaved, post, verdict


def main():
    builders = {**apps.CONTENDERS, "Stepwatch, general path": apps.stepwatch_general_path}
    built = {name: build() for name, build in builders.items()}
    times = interleaved({name: partial(post, app, apps.PATH) for name, app in built.items()})
    stack = added(times, "peer stack")
    print(f"A bare request takes {statistics.median(times['bare']) * 1e6:.1f} µs. Added to it:")
    for name in list(built)[1:]:
        cost = added(times, name)
        print(f"  {name:36}{cost * 1e6:7.1f} µs{cost / stack:7.2f} of the peer stack")
    request_met = verdict("Stepwatch / peer stack", added(times, "Stepwatch") / stack, 0.25)

    # Outside a request, so that each call includes writing to the histogram.
    makers = {"bare": apps.plain_step, "ours": apps.our_step, "peer": apps.peer_step}
    steps = {name: partial(make("predict"), b"") for name, make in makers.items()}
    times = interleaved(steps, calls=5000)
    ours, peer = added(times, "ours"), added(times, "peer")
    print(f"One step: {ours * 1e6:.2f} µs; a labelled prometheus-client timer: {peer * 1e6:.2f} µs")
    return verdict("Step / timer", ours / peer, 0.35) and request_met


if __name__ == "__main__":
    sys.exit(not main())
