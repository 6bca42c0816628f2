"""Every cause, from snapshots that are written by hand."""

from collections import Counter

import pytest

from stepwatch._core.records import Frame, ResourceRecord
from stepwatch._diagnosis.classify import classify
from stepwatch._diagnosis.frames import Location
from stepwatch._diagnosis.profile import Profile
from stepwatch._diagnosis.snapshot import (
    JobCode,
    LoopSnapshot,
    RequestSnapshot,
    SampleInterval,
    Scheduling,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
    Waiting,
    Work,
)
from stepwatch._diagnosis.stalls import StallTracker
from stepwatch._diagnosis.thread_causes import threads_contend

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
        SampleInterval(end, 0.01, 0.01, gc_shares),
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
    held = taken._replace(interval=taken.interval._replace(gil_wait_seconds=0.005))
    assert causes(held) == {("running", "f"): 0.2, ("gil", "hog"): 0.8}
    assert causes(taken) == {("running", "f"): 1}  # The GIL was free until the sampler took it.


def test_a_loop_that_is_polling_is_not_named_as_the_gils_holder():
    rivals = {
        LOOP: thread("wants_gil", work=Work(), cpu_rate=0.5),
        OTHER: thread("wants_gil", "hog", THEIRS, cpu_rate=0.25),
    }
    interval = SampleInterval(1.0, 0.01, 0.01, gil_wait_seconds=0.005)
    taken = on_worker(thread("wants_gil", "f", cpu_rate=0.25), rivals, whole={"interval": interval})
    assert causes(taken) == {("running", "f"): 0.25, ("gil", "hog"): 0.75}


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


@pytest.mark.parametrize("ready", [task(wait=None), task(timer_overdue=0.1), task(thread=WORKER)])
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
        (
            "anyio",
            {"tasks": [task(coroutines=("acquire_on_behalf_of", "run_sync_in_worker_thread"))]},
        ),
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


def test_a_job_that_is_past_anyios_limiter_waits_for_no_thread():
    handed_over = task(coroutines=("_wait", "wait", "run_sync_in_worker_thread"))
    assert causes(snapshot(tasks=[handed_over])) == {("awaiting", "fetch"): 1}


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
        ({LOOP: thread("wants_gil", work=Work(), cpu_rate=0.5)}, True),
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
    taken = snapshot(blocker, loop, whole={"interval": SampleInterval(1.0, 1.0, 1.0)})
    tracker, stalls = StallTracker(), []
    tracker.listeners.append(stalls.append)
    tracker.add(taken, classify(taken).loops)
    assert [stall.seconds for stall in stalls] == [stall_seconds]


SITE = "app.py", ("slots",)
SLOTS = ResourceRecord("semaphore", 2, "predict", "app.py", 7)
WAITER = task("predict", waiting=Waiting(SITE), holds={SITE})


def needs(taken):
    profile = Profile()
    profile.charge(classify(taken).charges["ours"], 1.0)
    return {(n.kind, n.slots, n.function): round(n.seconds, 6) for n in profile.needs(100)}


def test_contention_names_the_holders_where_they_work_and_not_other_waiters():
    others = [
        WAITER,
        task("rerank", holds={SITE}),
        task("to_thread", holds={SITE}, thread=WORKER),
        task("bystander"),
    ]
    threads = {WORKER: thread("asleep", "device", THEIRS, pool=7)}
    whole = {"other_tasks": others, "resources": {SITE: SLOTS}}
    taken = snapshot(threads, tasks=[task("side"), WAITER], whole=whole)
    assert causes(taken) == {("contention", "rerank"): 0.5, ("contention", "device"): 0.5}
    assert {blame.resource for blame, _ in classify(taken).charges["ours"].shares} == {SLOTS}
    assert needs(taken) == {}


def test_contention_with_no_holder_in_sight_names_no_code():
    assert causes(snapshot(tasks=[WAITER])) == {("contention", None): 1}
    waiter = thread("futex", "f")._replace(waiting=Waiting(SITE))
    assert causes(on_worker(waiter)) == {("contention", None): 1}


def test_a_declared_wait_at_a_semaphore_stays_a_queue():
    assert causes(snapshot(tasks=[WAITER], in_declared_wait=True)) == {("queue", "predict"): 1}


def test_a_request_shares_the_fate_of_the_thread_that_fills_its_queue():
    reader = thread("futex", "next_token")._replace(waiting=Waiting(object_id=99))
    producer = thread("runnable", "generate", Work())._replace(refers_to={99})
    assert causes(on_worker(reader, {OTHER: producer})) == {("running", "generate"): 1}


@pytest.mark.parametrize(
    ("taken_futures", "expected", "activity"),
    [
        ({1}, ("blocked", "device"), None),
        ({2}, ("queue", "device"), "batcher"),
        (set(), ("awaiting", "submit"), "future"),
    ],
)
def test_a_batchers_clients_are_in_its_batch_or_in_its_queue(taken_futures, expected, activity):
    def client(future):
        waiting = Waiting(object_id=future, is_for_apps_future=True)
        return RequestSnapshot(1.0, [task("submit", waiting=waiting)])

    batcher = task("run_jobs", thread=WORKER, refers_to=taken_futures)._replace(work=Work())
    whole = {"other_tasks": [batcher], "requests": {"ours": client(1), "theirs": client(2)}}
    taken = snapshot({WORKER: thread("asleep", "device", Work(), pool=7)}, whole=whole)
    assert causes(taken) == {expected: 1}
    assert classify(taken).charges["ours"].shares[0][0].location.activity == activity


@pytest.mark.parametrize(("state", "gil_was_held"), [("wants_gil", True), ("runnable", False)])
def test_code_on_the_loop_needs_the_gil_only_if_the_sampler_had_to_wait_for_it(state, gil_was_held):
    interval = SampleInterval(1.0, 0.01, 0.01, gil_wait_seconds=0.005 * gil_was_held)
    taken = snapshot({LOOP: thread(state, "f")}, HELD, whole={"interval": interval})
    taken = taken._replace(requests={"ours": RequestSnapshot(1.0, threads=[LOOP])})
    kinds = ["event_loop", "cpu"] + ["gil"] * gil_was_held
    assert needs(taken) == {(kind, None, "f"): 1 for kind in kinds}


@pytest.mark.parametrize(("state", "needs_gil"), [("wants_gil", True), ("runnable", False)])
def test_a_thread_that_gave_up_the_gil_at_once_still_needed_it(state, needs_gil):
    interval = SampleInterval(1.0, 0.01, 0.01, asked_for_gil_at_once=True)
    taken = on_worker(thread(state, "f"), whole={"interval": interval})
    assert (("gil", None, "f") in needs(taken)) is needs_gil


def after_a_job(waiter, gil_wait_seconds=0.003, **more):
    interval = SampleInterval(1.0, 0.01, 0.01, gil_wait_seconds=gil_wait_seconds)
    job_code = {
        task("endpoint", coroutines=("to_thread",)).await_site: JobCode("encode", at("model"))
    }
    return snapshot(tasks=[waiter], whole={"interval": interval, "job_code": job_code}, **more)


@pytest.mark.parametrize("wait", ["a future", None])
def test_a_job_that_ended_while_the_sampler_waited_for_the_gil_was_running(wait):
    taken = after_a_job(task("endpoint", wait, coroutines=("to_thread",)))
    assert causes(taken) == {("running", "model"): 1}
    assert needs(taken) == {("cpu", None, "model"): 1, ("gil", None, "model"): 1}
    assert classify(taken).charges["ours"].during == "encode"


@pytest.mark.parametrize(
    ("coroutine", "more"),
    [
        pytest.param("read", {}, id="another wait at that line"),
        pytest.param("to_thread", {"gil_wait_seconds": 0.0}, id="the GIL was free"),
    ],
)
def test_no_job_is_blamed_for_the_gil_unless_only_it_can_have_held_it(coroutine, more):
    taken = after_a_job(task("endpoint", coroutines=(coroutine,)), **more)
    assert causes(taken) == {("awaiting", "endpoint"): 1}


@pytest.mark.parametrize(
    ("holder", "expected"),
    [
        ({"loop": HELD, "threads": BLOCKER}, ("event_loop", "forward")),
        ({"threads": {OTHER: thread("wants_gil", "hog", THEIRS)}}, ("gil", "hog")),
    ],
)
@pytest.mark.parametrize(
    "waiter", [task("endpoint", coroutines=("to_thread",)), task("view", awaits_a_job=True)]
)
def test_a_hop_to_or_from_a_thread_waits_for_the_loop_and_the_gil(waiter, holder, expected):
    assert causes(after_a_job(waiter, **holder)) == {expected: 1}


def test_a_job_needs_anyios_slot_while_it_is_handed_over_too():
    handing_over = task("endpoint", anyio_slots=2)
    assert needs(snapshot(tasks=[handing_over])) == {("thread_pool", 2, "endpoint"): 1}
    worker = thread("asleep", "f", pool="anyio")._replace(pool_slots=2)
    assert needs(on_worker(worker, tasks=[handing_over])) == {("thread_pool", 2, "f"): 1}


def test_a_request_that_fans_out_needs_a_slot_for_each_of_its_tasks():
    tasks = [task("rerank", holds={SITE})] * 2
    taken = snapshot(tasks=tasks, whole={"resources": {SITE: SLOTS}})
    assert needs(taken) == {("semaphore", 2, "rerank"): 2}


def test_needs_count_native_threads_and_leave_out_waits_for_a_core():
    worker = thread("runnable", "f", pool="anyio", cpu_rate=0.5, core_wait_share=0.5)
    whole = {"native_cpu_rate": 1.5, "resources": {SITE: SLOTS}}
    taken = on_worker(worker._replace(pool_slots=40, holds={SITE}), whole=whole)
    expected = {("cpu", None, "f"): 2, ("thread_pool", 40, "f"): 0.5, ("semaphore", 2, "f"): 0.5}
    assert needs(taken) == expected


@pytest.mark.parametrize(
    ("location", "gil_was_held", "advice"),
    [
        (at("f"), False, "Run that call in a thread"),
        (at("f"), True, "would add no capacity"),
        (at("f", in_app=False), False, "a library's"),
        (at("f")._replace(activity="setup"), False, "do it once"),
    ],
)
def test_a_stalls_advice_follows_from_what_the_code_is(location, gil_was_held, advice):
    blocker = {LOOP: ThreadSnapshot(Scheduling("wants_gil"), Work(), location)}
    interval = SampleInterval(1.0, 0.01, 0.01, gil_wait_seconds=0.005 * gil_was_held)
    taken, tracker, stalls = (
        snapshot(blocker, HELD, whole={"interval": interval}),
        StallTracker(),
        [],
    )
    tracker.listeners.append(stalls.append)
    tracker.add(taken, classify(taken).loops)
    assert advice in stalls[0].describe()


@pytest.mark.parametrize("has_replied", [True, False])
def test_work_on_the_loop_after_a_reply_is_still_a_need(has_replied):
    audit = thread("asleep", "audit", THEIRS._replace(has_replied=has_replied))
    found = classify(snapshot({LOOP: audit}, HELD)).uses_after_replies
    assert [use.kind for use, slots in found if slots] == ["event_loop"] * has_replied
