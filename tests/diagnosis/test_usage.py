"""The metrics of utilisation, from snapshots that are written by hand."""

import pytest
from diagnosis.test_classify import HELD, LOOP, OURS, POLLING, snapshot, task, thread

from stepwatch._core.records import ResourceRecord
from stepwatch._diagnosis import host
from stepwatch._diagnosis.classify import classify
from stepwatch._diagnosis.snapshot import RequestSnapshot, Waiting
from stepwatch._diagnosis.usage import Usage, count_busy_slots


class Metrics:
    """Keeps what is written, by resource and pool. Its process is one of four workers."""

    def __init__(self):
        self.busy, self.slots, self.store = {}, {}, self

    def workers(self):
        return 4

    def add(self, metric, labels, amount):
        self.busy[labels] = self.busy.get(labels, 0) + amount

    def set(self, metric, labels, value):
        self.slots[labels] = value


def occupied(taken, resource):
    """Return the busy slots and all the slots of each of a resource's pools."""
    count_busy_slots([metrics := Metrics()], classify(taken), taken.interval.seconds)
    return {
        pool: (round(seconds / taken.interval.seconds, 6), metrics.slots.get((kind, pool)))
        for (kind, pool), seconds in metrics.busy.items()
        if kind == resource
    }


def on_threads(*pools, groups=1, **scheduling):
    """Return a snapshot with one request on a thread of each of these pools and sizes."""
    threads = {
        ident: thread("runnable", "f", pool=pool, **scheduling)._replace(pool_slots=slots)
        for ident, (pool, slots) in enumerate(pools, 10)
    }
    requests = {ident: RequestSnapshot(1.0, threads=[ident]) for ident in threads}
    return snapshot(threads, whole={"requests": requests, "groups": groups})


def test_an_idle_worker_has_its_share_of_the_cores_and_no_busy_time(monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 2.0)
    Usage(metrics := Metrics()).measure(0.0)
    assert metrics.slots == {("event_loop", ""): 1, ("gil", ""): 1, ("cpu", ""): 0.5}
    assert metrics.busy == dict.fromkeys(metrics.slots, 0)


@pytest.mark.parametrize(
    ("loop", "code", "busy"),
    [
        (POLLING, thread("asleep", cpu_rate=0.25), 0.25),
        (HELD, thread("asleep", "f"), 1),
        (HELD, thread("runnable", "f", cpu_rate=1.0), 1),
        (HELD, thread("runnable", "f", cpu_rate=0.25, core_wait_share=0.75), 1),
        (HELD, thread("unknown", "f", cpu_rate=0.25), 1),
    ],
    ids=["brief work", "a sleep", "computing", "short of a core", "no /proc"],
)
def test_a_loop_is_busy_whenever_it_is_not_polling(loop, code, busy):
    assert occupied(snapshot({LOOP: code}, loop), "event_loop")[""][0] == busy


def test_two_loops_do_not_overfill_one_workers_slot():
    threads = dict.fromkeys([LOOP, 2], thread("asleep", "f"))
    taken = snapshot(threads, whole={"loops": dict.fromkeys(threads, HELD)})
    assert occupied(taken, "event_loop")[""][0] == 1


def test_a_pools_thread_is_busy_while_it_waits_for_a_core():
    taken = on_threads(("anyio", 2), ("anyio", 2), core_wait_share=0.75)
    assert occupied(taken, "thread_pool") == {"anyio-2": (2, 2)}


def test_pools_are_not_added_to_each_other():
    taken = on_threads((101, 1), (102, 1), (103, 8), (103, 8), ("anyio", 40), ("anyio", 1))
    assert occupied(taken, "thread_pool") == {
        "executor-1": (1, 1),
        "executor-8": (2, 8),
        "anyio-40": (1, 40),
        "anyio-1": (1, 1),
    }


def test_one_group_of_requests_stands_for_all():
    assert occupied(on_threads(("anyio", 40), groups=3), "thread_pool") == {"anyio-40": (3, 40)}


def test_a_batch_occupies_its_thread_once():
    worker = thread("asleep", "f", OURS._replace(requests=("a", "b")), pool=101)
    requests = dict.fromkeys("ab", RequestSnapshot(1.0, threads=[10]))
    taken = snapshot({10: worker._replace(pool_slots=1)}, whole={"requests": requests})
    assert occupied(taken, "thread_pool") == {"executor-1": (1, 1)}


def test_a_semaphore_counts_its_holders_and_its_label_shows_no_code():
    site = "app.py", ("slots",)
    holder = task(holds=frozenset([site]))
    tasks = [holder, holder, holder._replace(waiting=Waiting(site))]
    whole = {
        "requests": {n: RequestSnapshot(1.0, [each]) for n, each in enumerate(tasks)},
        "resources": {site: ResourceRecord("semaphore", 2, "predict", "app.py", 7)},
    }
    [(pool, slots)] = occupied(snapshot(whole=whole), "semaphore").items()
    assert slots == (2, 2)
    assert "app" not in pool
