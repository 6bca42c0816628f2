"""The sampler's sleeps follow from what a snapshot costs."""

from types import SimpleNamespace

import pytest

from stepwatch._diagnosis import pacing
from stepwatch._diagnosis.snapshot import SampleInterval
from stepwatch._runtime import Ballast


@pytest.mark.parametrize(
    ("snapshots", "cost", "cpu_rate", "request_rate", "share_of_a_core"),
    [
        (100, 0.001, 0.1, 10, 0.06),
        (100, 0.001, 1.0, 10, 0.02),
        (100, 0.01, 0.1, 10, 0.012),
        (200, 0.001, 0.1, 10, 0.012),
        (100, 0.001, 1.0, 10_000, 0.005),
        (200, 0.00001, 0.1, 10, 0.001),  # No sleep is shorter than 10 ms.
    ],
)
def test_the_sampler_keeps_to_its_budget(
    monkeypatch, snapshots, cost, cpu_rate, request_rate, share_of_a_core
):
    used = SimpleNamespace(thread=0.0, process=0.0)
    clocks = SimpleNamespace(thread_time=lambda: used.thread, process_time=lambda: used.process)
    monkeypatch.setattr(pacing, "time", clocks)
    monkeypatch.setattr(pacing, "MAX_INTERVAL_SECONDS", 10.0)
    pacer = pacing.Pacer(Ballast())
    for _ in range(snapshots):
        seconds = pacer.seconds
        used.thread += cost
        used.process += cpu_rate * seconds
        pacer.keep_to_budget(SampleInterval(0.0, seconds, seconds), round(request_rate * seconds))
    assert cost / pacer.seconds == pytest.approx(share_of_a_core, rel=0.01)
