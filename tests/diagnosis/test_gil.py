"""The switch interval is lowered only as far, and only for as long, as the sampler needs."""

import sys

import pytest

from stepwatch._diagnosis.gil import SwitchInterval, restore_switch_interval
from stepwatch._diagnosis.sampler import sampler
from support import eventually

DEFAULT, SHORT, SHORTEST = 0.005, 0.000503, 0.000011


@pytest.fixture
def interval():
    eventually(lambda: not sampler.is_awake)
    sys.setswitchinterval(DEFAULT)
    yield SwitchInterval()
    sys.setswitchinterval(DEFAULT)


def during_a_sleep(interval, now):
    interval.lower_if_needed(now)
    seconds = sys.getswitchinterval()
    restore_switch_interval()
    assert sys.getswitchinterval() == pytest.approx(DEFAULT)
    return pytest.approx(seconds)


@pytest.mark.parametrize(
    ("waited_ms", "wake_ups", "expected"),
    [
        pytest.param(0, 0, DEFAULT, id="the GIL was free"),
        pytest.param(5.2, 2, DEFAULT, id="the holder had to give it up"),
        pytest.param(300, 60, DEFAULT, id="one long call held it"),
        pytest.param(3, 1, SHORT, id="short code ended first"),
        pytest.param(8, 150, SHORTEST, id="the holder kept taking it back"),
    ],
)
def test_a_wait_for_the_gil_decides_the_next_intervals(interval, waited_ms, wake_ups, expected):
    interval.note_wait(100.0, waited_ms / 1000, wake_ups)
    assert during_a_sleep(interval, 101.0) == expected
    assert during_a_sleep(interval, 110.0) == DEFAULT


def test_the_shortest_interval_does_not_renew_itself_by_its_own_timeouts(interval):
    interval.note_wait(100.0, 0.008, 150)
    assert during_a_sleep(interval, 102.0) == SHORTEST
    interval.note_wait(102.0, 0.008, 150)
    assert during_a_sleep(interval, 104.0) == DEFAULT


def test_it_is_left_alone_while_the_apps_threads_compete(interval):
    interval.note_wait(100.0, 0.008, 150)
    interval.contention_at = 100.0
    assert during_a_sleep(interval, 101.0) == DEFAULT


def test_an_interval_that_the_app_sets_during_a_sleep_stays(interval):
    interval.note_wait(100.0, 0.008, 150)
    interval.lower_if_needed(101.0)
    sys.setswitchinterval(0.02)
    restore_switch_interval()
    assert sys.getswitchinterval() == pytest.approx(0.02)


def test_an_interval_of_ours_that_the_app_saves_and_puts_back_is_undone(interval):
    interval.note_wait(100.0, 0.008, 150)
    interval.lower_if_needed(101.0)
    saved = sys.getswitchinterval()
    restore_switch_interval()
    sys.setswitchinterval(saved)
    during_a_sleep(interval, 110.0)
