"""Every cause, from snapshots that are written by hand."""

from collections import Counter

import pytest

from stepwatch._core.records import Frame
from stepwatch._diagnosis.classify import classify, threads_contend
from stepwatch._diagnosis.frames import Location
from stepwatch._diagnosis.profile import Profile
from stepwatch._diagnosis.snapshot import (
    Interval,
    LoopSnapshot,
    RequestSnapshot,
    Scheduling,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
    Work,
)
from stepwatch._diagnosis.stalls import StallTracker

LOOP, WORKER, OTHER = 1, 2, 3
OURS, THEIRS = Work("predict", "/ours", ("ours",)), Work("embed", "/theirs", ("theirs",))
POLLING, HELD = LoopSnapshot(is_polling=True), LoopSnapshot(held_seconds=0.1)


def at(function, in_app=True):
    return Location(Frame(function, "app.py", 1), in_app=in_app)


def thread(state, function=None, work=OURS, pool=None, **scheduling):
    location = at(function) if function else Location()
    return ThreadSnapshot(Scheduling(state, **scheduling), work, location, pool)


def task(function="fetch", wait="a future", **fields):
    return TaskSnapshot(LOOP, OURS, at(function), wait=wait, **fields)


def snapshot(threads=(), loop=POLLING, gc_shares=(0, 0, 0), end=1.0, whole=None, **request):
    return Snapshot(
        Interval(end, 0.01, 0.01, gc_shares),
        {LOOP: loop},
        {LOOP: thread("asleep", work=Work()), **dict(threads)},
        {"ours": RequestSnapshot(age=1.0, **request)},
    )._replace(**whole or {})


def causes(*snapshots):
    """Return the share of our request's time for each cause and function."""
    profile = Profile()
    for each in snapshots:
        profile.charge(classify(each).charges["ours"], each.interval.end)
    shares = Counter()
    for record in profile.finish(1.0)[0]:
        shares[record.cause, record.function] += record.seconds
    return {key: round(share, 6) for key, share in shares.items()}


def on_worker(worker, others=(), **more):
    taken = snapshot({WORKER: worker, **dict(others)}, **more)
    request = taken.requests["ours"]._replace(threads=[WORKER])
    return taken._replace(requests={"ours": request})


BLOCKER = {LOOP: thread("asleep", "forward", THEIRS)}


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        (thread("runnable", "f"), {("running", "f"): 1}),
        (thread("asleep", "f"), {("blocked", "f"): 1}),
        (thread("futex", "f"), {("blocked", "f"): 1}),
        (thread("wants_gil", "f"), {("running", "f"): 1}),  # The sampler took the GIL from it.
        (
            thread("runnable", "f", core_wait_share=0.75),
            {("running", "f"): 0.25, ("cpu_wait", "f"): 0.75},
        ),
        (thread("unknown", "f", cpu_rate=0.25), {("running", "f"): 0.25, ("unknown", "f"): 0.75}),
    ],
)
def test_a_threads_state_is_its_requests_cause(worker, expected):
    assert causes(on_worker(worker)) == expected


def test_the_gil_is_shared_in_proportion_to_cpu_use_and_its_busiest_holder_is_named():
    rivals = {
        OTHER: thread("wants_gil", "hog", Work(), cpu_rate=0.6),
        4: thread("wants_gil", "lesser", Work(), cpu_rate=0.2),
        5: thread("runnable", "native", Work(), cpu_rate=1.0),
    }
    taken = on_worker(thread("wants_gil", "f", cpu_rate=0.2), rivals)
    assert causes(taken) == {("running", "f"): 0.2, ("gil", "hog"): 0.8}


@pytest.mark.parametrize(("native_cpu_rate", "cause"), [(1.5, "cpu_wait"), (0, "blocked")])
def test_a_thread_that_waits_for_torchs_threads_shares_their_fate(native_cpu_rate, cause):
    worker = thread("futex", "f", cpu_rate=0.1, core_wait_share=1.0)
    assert causes(on_worker(worker, whole={"native_cpu_rate": native_cpu_rate})) == {
        (cause, "f"): 1
    }


def test_a_collection_delays_a_running_thread_but_not_a_sleeping_one():
    running = on_worker(thread("runnable", "f"), gc_shares=(0, 0, 0.5))
    assert causes(running) == {("running", "f"): 0.5, ("gc", None): 0.5}
    assert causes(on_worker(thread("asleep", "f"), gc_shares=(0, 0, 0.5))) == {("blocked", "f"): 1}


def test_a_suspended_task_is_awaiting():
    assert causes(snapshot(tasks=[task()])) == {("awaiting", "fetch"): 1}


def test_a_declared_wait_is_a_queue_on_the_loop_and_on_a_thread():
    assert causes(snapshot(tasks=[task()], in_declared_wait=True)) == {("queue", "fetch"): 1}
    assert causes(on_worker(thread("futex", "f"), in_declared_wait=True)) == {("queue", "f"): 1}


@pytest.mark.parametrize(
    "ready", [task(wait=None), task(timer_overdue=0.1), task(anyio_thread=WORKER)]
)
def test_a_ready_task_waits_for_the_code_that_holds_the_loop(ready):
    assert causes(snapshot(BLOCKER, HELD, tasks=[ready])) == {("event_loop", "forward"): 1}


def test_a_sleep_that_is_not_due_loses_nothing_to_a_held_loop():
    taken = snapshot(BLOCKER, HELD, tasks=[task(timer_overdue=-1.0)])
    assert causes(taken) == {("awaiting", "fetch"): 1}


def test_a_loop_with_no_core_is_not_blamed_on_the_servers_code():
    starved = ThreadSnapshot(Scheduling("runnable", core_wait_share=1), Work(), at("parse", False))
    taken = snapshot({LOOP: starved}, HELD, tasks=[task(wait=None)])
    assert causes(taken) == {("cpu_wait", None): 1}


def test_io_that_ends_with_a_hold_was_ready_but_io_that_outlasts_it_was_not():
    during = snapshot(BLOCKER, HELD, tasks=[task()])
    assert causes(during) == {("event_loop", "forward"): 1}
    after = snapshot(loop=POLLING._replace(polled_at=2.0), end=2.0, tasks=[task()])
    assert causes(during, after) == {("awaiting", "fetch"): 1}


@pytest.mark.parametrize(
    ("pool", "waiting"),
    [
        ("anyio", {"tasks": [task(coroutines=("acquire", "run_sync_in_worker_thread"))]}),
        (7, {"tasks": [task()], "queued_in": [(7, OURS)]}),
    ],
)
def test_a_full_pool_names_the_code_on_its_own_threads(pool, waiting):
    threads = {
        WORKER: thread("asleep", "index", THEIRS, pool),
        OTHER: thread("asleep", "encode", THEIRS, pool),
        4: thread("asleep", "elsewhere", THEIRS, 8),
    }
    expected = {("thread_pool", "index"): 0.5, ("thread_pool", "encode"): 0.5}
    assert causes(snapshot(threads, **waiting)) == expected


@pytest.mark.parametrize(
    "side_task",
    [
        task("side", awaits_tasks=True, coroutines=("a",) * 9),
        task("side", coroutines=("wait", "receive", "a", "b")),
        task("side", coroutines=("_wait", "wait", "a", "b")),
        task("side", coroutines=("sleep",)),
    ],
)
def test_the_task_with_the_real_wait_speaks_for_its_request(side_task):
    real = task(coroutines=("read", "fetch"))
    for tasks in ([real, side_task], [side_task, real]):
        assert causes(snapshot(tasks=tasks)) == {("awaiting", "fetch"): 1}


def test_a_snapshot_of_one_group_stands_for_all_of_the_time_since_that_groups_last():
    taken = snapshot(tasks=[task()], whole={"groups": 5})
    assert classify(taken).charges["ours"].seconds == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({}, False),
        ({LOOP: thread("wants_gil", work=Work())}, False),  # It is polling, and only has a timer.
        ({OTHER: thread("wants_gil", "g", THEIRS, cpu_rate=0.01)}, True),
        ({OTHER: thread("wants_gil", "hog", Work(), cpu_rate=0.9)}, True),
    ],
)
def test_threads_contend_when_two_with_work_want_the_gil(others, expected):
    assert threads_contend(on_worker(thread("wants_gil", "f"), others)) is expected


@pytest.mark.parametrize(("held_seconds", "stall_seconds"), [(0.0, 0.01), (3.0, 1.0)])
def test_a_stall_is_no_longer_than_the_loop_is_late(held_seconds, stall_seconds):
    blocker = {LOOP: thread("asleep", "forward", Work())}
    loop = LoopSnapshot(held_seconds=held_seconds)
    taken = snapshot(blocker, loop, whole={"interval": Interval(1.0, 1.0, 1.0)})
    tracker, stalls = StallTracker(), []
    tracker.listeners.append(stalls.append)
    tracker.add(taken, classify(taken).loops)
    assert [stall.seconds for stall in stalls] == [stall_seconds]
