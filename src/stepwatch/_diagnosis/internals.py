"""Every private name of CPython, anyio and the servers that Stepwatch reads.

Each function returns plain values, weak references, and objects of our own. Those that look at
another thread do so in one `AtomicRead`. Where a name is missing the answer is empty, so the time
is reported as awaiting or unknown. tests/diagnosis/test_internals.py checks each name.
"""

import asyncio
import ctypes
import gc
import opcode
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import thread as executors
from contextlib import contextmanager
from contextvars import Context
from functools import cache, partial
from itertools import chain, compress, islice, repeat, takewhile
from operator import attrgetter, call, eq, gt, is_, itemgetter, methodcaller, not_
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import anyio

from .._capture.context import current
from .._capture.runs import StepOwner, StepRun
from .atomic import (
    AtomicRead,
    Held,
    are_of_type,
    attribute,
    column,
    flatten,
    last,
    not_none,
    of_type,
    referents,
    result_of,
    where,
)

Innermost = StepRun | StepOwner | None
"""The step, or else the request or the batch, that is current in a context."""

Stack = list[tuple[CodeType, int | None]]
"""Each frame's code and line, innermost first."""

TaskReference = weakref.ref["asyncio.Task[Any]"]
"""Each has been hashed while its task was alive, so it stays usable as a key afterwards."""

Subject = int | TaskReference
"""A thread's ident, or a task."""

ANYIO_POOL = "anyio"
LOOP_DISPATCHERS = ("Handle._run", "BaseEventLoop._run_once")
"""The functions of asyncio that call all code on the loop."""
ANYIO_THREAD_CALL = "run_sync_in_worker_thread"
"""A task in this coroutine waits for one of anyio's threads, or for that thread's result."""
WAITS_FOR_TASKS = {"_wait", "wait_for", "__aexit__", "_aexit", "call_next", "body_stream"}
"""Coroutines of asyncio, anyio and Starlette that only wait for other tasks."""

_MAX_FRAMES = 256
_tasks_module: Any = asyncio.tasks
_current_frames = sys._current_frames
_FUTURE_TYPES = asyncio.Future, getattr(asyncio.futures, "_PyFuture", asyncio.Future)
_CODE_AND_LINE = attrgetter("f_code", "f_lineno")
_DEAD_REFERENCE = type(None)  # Calling it gives None, as a dead weak reference does.
_FUNCTION_START = bytes([opcode.opmap["RESUME"], 0])

can_read_frames = getattr(sys, "_is_gil_enabled", lambda: True)
"""Tells whether other threads' frames may be read. Without the GIL, that can crash."""


@cache
def interpreter_memory() -> range:
    """Return addresses that include the GIL's, but no lock of the app's: those are on the heap."""
    try:
        start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    except ValueError:
        return range(0)
    return range(start, start + 2**18)


def socket_descriptor(receive: object) -> int | None:
    """Return a request's socket. ASGI has none, but uvicorn's `receive` is a method that has.

    That helps behind a proxy, where uvicorn replaces the client's address in the scope.
    """
    transport: Any = getattr(getattr(receive, "__self__", None), "transport", None)
    socket = transport.get_extra_info("socket") if hasattr(transport, "get_extra_info") else None
    return socket.fileno() if socket else None


def _loaded_class(module: str, name: str) -> tuple[type, ...]:
    """Return a library's class for `of_type`, or no class if the app has not imported it."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if isinstance(found, type) else ()


def _anyio_worker_class() -> tuple[type, ...]:
    return _loaded_class("anyio._backends._asyncio", "WorkerThread")


def waits_for_anyio_thread(coroutines: tuple[str, ...]) -> bool:
    """Tell, from the names in a task's chain of awaits, whether it queues at a pool's limiter."""
    return ANYIO_THREAD_CALL in coroutines and "acquire_on_behalf_of" in coroutines


def _innermost_in(contexts: Iterable[Context]) -> Iterator[Innermost]:
    return map(Context.get, contexts, repeat(current))


# Threads


class ThreadInfo(NamedTuple):
    """One Python thread. `pool` is `ANYIO_POOL`, or the id of an executor's queue, or None."""

    native_id: int
    is_ours: bool
    pool: str | int | None
    has_job: bool
    pool_slots: int | None = None  # Of an executor. anyio's threads serve any limiter.


def threads() -> dict[int, ThreadInfo]:
    """Return the threads that `threading` knows of, by ident."""
    read = AtomicRead()
    held = read.hold(_values([_active_threads()]))
    idents, ids = read.copy(_active_threads()), read.copy(map(id, held))
    native_ids, names = read.copy(column(held, "_native_id")), read.copy(column(held, "_name"))

    anyio_workers = read.hold(of_type(held, _anyio_worker_class()))
    anyio_ids = read.copy(map(id, anyio_workers))
    anyio_jobs = read.copy(column(column(anyio_workers, "queue"), "unfinished_tasks"))

    queues = [_executor_queues()]
    executor_threads = read.hold(map(call, flatten(queues)))
    executor_ids = read.copy(map(id, executor_threads))
    executor_pools = read.copy(map(id, _values(queues)))
    # A thread's first argument is a weak reference to its executor, until the thread ends.
    arguments = map(getattr, executor_threads, repeat("_args"), repeat((_DEAD_REFERENCE,)))
    executor_sizes = read.copy(column(map(call, map(itemgetter(0), arguments)), "_max_workers"))
    tops = read.hold(result_of(_current_frames))
    top_idents, top_codes = read.copy(flatten(tops)), read.copy(column(_values(tops), "f_code"))
    executor_idents = read.copy(column(executor_threads, "_ident"))
    read.run()

    # By the id of the `Thread`, because one that has ended keeps its ident, which is then reused.
    pools: dict[int, tuple[Any, ...]] = {
        each: (ANYIO_POOL, bool(jobs)) for each, jobs in zip(anyio_ids, anyio_jobs, strict=True)
    }
    idle_code, codes = executors._worker.__code__, dict(zip(top_idents, top_codes, strict=True))
    in_executors = zip(executor_ids, executor_idents, executor_pools, executor_sizes, strict=True)
    for each, ident, pool, size in in_executors:
        pools[each] = pool, codes.get(ident, idle_code) is not idle_code, size
    return {
        ident: ThreadInfo(
            native_id, str(name).startswith("stepwatch-"), *pools.get(each, (None, False))
        )
        for ident, each, native_id, name in zip(idents, ids, native_ids, names, strict=True)
        if native_id
    }


def _active_threads() -> dict[int, threading.Thread]:
    return threading._active  # type: ignore[attr-defined,no-any-return]


def _values(dicts: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    """Start to iterate only when the read runs. Until then the dicts may change in size."""
    return flatten(map(dict.values, dicts))


def stack(thread: int) -> Stack:
    """Return a thread's stack, but not a frame that has yet to run anything.

    Python gives up the GIL as a function starts, after what may have been a long operation.
    """
    read = AtomicRead()
    frames = _hold_frames(read, thread)
    found, offsets = read.copy(map(_CODE_AND_LINE, frames)), read.copy(column(frames, "f_lasti"))
    read.run()
    is_starting = found and found[0][0].co_code[offsets[0] : offsets[0] + 2] == _FUNCTION_START
    return found[1:] if is_starting else found


def is_between_jobs(stack: Stack) -> bool:
    """Tell whether this is the stack of a pool's thread that waits for its next job."""
    names = [code.co_qualname for code, _ in stack[:3]]
    return names[:1] == ["_worker"] or names == ["Condition.wait", "Queue.get", "WorkerThread.run"]


def anyio_job(thread: int) -> int | None:
    """Return the id of the future of the job on one of anyio's threads, from anyio 4.17 on.

    In earlier releases the task that awaits the job knows the thread, so `wait_of` finds that.
    """
    run_job = next((getattr(each, "_run_job", None) for each in _anyio_worker_class()), None)
    if run_job is None:
        return None
    read = AtomicRead()
    with _variables_in(read, _hold_frames(read, thread), run_job.__code__) as held:
        ids = read.copy(map(id, not_none(map(methodcaller("get", "future"), held))))
    read.run()
    return next(iter(ids), None)


def _hold_frames(read: AtomicRead, thread: int) -> Held:
    top = not_none(map(dict.get, result_of(_current_frames), (thread,)))
    return read.follow(top, partial(column, name="f_back"), _MAX_FRAMES)


# Executors


def _executor_queues() -> dict["weakref.ref[threading.Thread]", Any]:
    """Return the queue of each thread of every `ThreadPoolExecutor`."""
    return executors._threads_queues.data  # type: ignore[attr-defined,no-any-return]


def default_executor_load(loop: asyncio.AbstractEventLoop) -> tuple[int, int] | None:
    """Return the busy threads and the queued jobs of the pool behind `asyncio.to_thread`.

    Call it on the loop. The answer is None until the loop has made that pool.
    """
    # uvloop keeps it in a C field, which only the garbage collector's view shows.
    candidates = [getattr(loop, "_default_executor", None), *gc.get_referents(loop)]
    executor = next((each for each in candidates if isinstance(each, ThreadPoolExecutor)), None)
    if executor is None or not can_read_frames():
        return None
    queue = executor._work_queue
    busy = sum(each.has_job for each in threads().values() if each.pool == id(queue))
    return busy, queue.qsize()


def running_job(thread: int) -> tuple[int | None, list[Innermost]]:
    """Describe the job on an executor's thread.

    Returns the id of its asyncio future, then who submitted it and everyone who awaits it.
    """
    read = AtomicRead()
    with _variables_in(read, _hold_frames(read, thread), executors._WorkItem.run.__code__) as held:
        futures = _hold_futures(read, map(methodcaller("get", "self"), held))
    ids = read.copy(map(id, futures))
    found = read.copy(_innermost_in(map(itemgetter(1), flatten(attribute(futures, "_callbacks")))))
    read.run()
    return next(iter(ids), None), found


def awaiting_queued_jobs(pool: int) -> list[Innermost]:
    """Return everyone who awaits a job that is still in an executor's queue."""
    read = AtomicRead()
    queues = read.hold(_values([_executor_queues()]))
    is_wanted = map(eq, map(id, queues), repeat(pool))
    contents = read.hold(referents(last(read.hold(compress(queues, is_wanted)))))
    if sys.version_info < (3, 13):  # The queue keeps its items in a list.
        contents = read.hold(flatten(of_type(contents, list)))
    callbacks = attribute(_hold_futures(read, of_type(contents, executors._WorkItem)), "_callbacks")
    after_the_first = map(itemgetter(slice(1, None)), callbacks)
    found = read.copy(_innermost_in(map(itemgetter(1), flatten(after_the_first))))
    read.run()
    return found


def _hold_futures(read: AtomicRead, jobs: Iterable[Any]) -> Held:
    """Hold the asyncio futures that stand for some jobs. `wrap_future` links them by closures.

    Each of a future's callbacks comes with a context. The first is `wrap_future`'s own, with the
    context of whoever submitted the job. Later ones are of those who wait for it.
    """
    closures = read.hold(flatten(attribute(jobs, "future", "_done_callbacks")))
    cells = flatten(attribute(of_type(closures, FunctionType), "__closure__"))
    return read.hold(of_type(read.hold(referents(cells)), _FUTURE_TYPES))


# Tasks


def all_tasks(loops: Iterable[asyncio.AbstractEventLoop]) -> list[TaskReference]:
    """Return at least the unfinished tasks of these loops."""
    registry = getattr(_tasks_module, "_scheduled_tasks", None)
    found = set((_tasks_module._all_tasks if registry is None else registry).data)
    if sys.version_info >= (3, 14):  # Tasks written in C are in a list of the interpreter's.
        found.update(map(weakref.ref, flatten(map(asyncio.all_tasks, loops))))
    return list(found)


def running_task(loop: asyncio.AbstractEventLoop) -> TaskReference | None:
    is_c_code = isinstance(asyncio.current_task, BuiltinFunctionType)
    current_task = asyncio.current_task if is_c_code else _tasks_module._current_tasks.get
    read = AtomicRead()
    found = read.copy(map(weakref.ref, not_none(map(current_task, (loop,)))))
    read.copy(map(hash, found))
    read.run()
    return found[0] if found else None


def innermost_of_tasks(tasks: list[TaskReference]) -> tuple[list[TaskReference], list[Innermost]]:
    """Return those of the tasks that have not ended, and what is current in each."""
    read = AtomicRead()
    held = read.hold(map(call, tasks))
    are_pending = read.copy(map(eq, column(held, "_state"), repeat("PENDING")))
    # Python 3.11 shows a task's context only to the garbage collector.
    contexts = map(
        filter,
        repeat(Context.__instancecheck__),
        map(gc.get_referents, compress(held, are_pending)),
    )
    found = read.copy(_innermost_in(map(next, contexts, repeat(Context()))))
    read.run()
    return list(compress(tasks, are_pending)), found


class Wait(NamedTuple):
    """Where a task is suspended. All of this stays true for as long as it awaits the same future.

    Attributes:
        loop_id: The `id` of the task's loop.
        future: None if the task is running, or is ready to.
        is_for_tasks: Whether the future is another task, or that of `asyncio.gather`.
        timer_due_at: For `asyncio.sleep`, when it ends by the loop's clock.
        anyio_job: The id of the future of the job that it has handed to anyio's pool.
        anyio_thread: The ident of the thread that has the job, if the task knows it.
        anyio_slots: The size of the job's limiter, if the task knows it.
    """

    loop_id: int | None
    stack: Stack
    future: "weakref.ref[asyncio.Future[Any]] | None"
    future_id: int | None
    is_for_tasks: bool
    timer_due_at: float | None
    anyio_job: int | None
    anyio_thread: int | None
    anyio_slots: int | None


# What `async for`, `anext` and `__await__` return leads to its coroutine only as a referent.
_WRAPPERS = "async_generator_asend async_generator_athrow coroutine_wrapper anext_awaitable"
_NEXT_IN_CHAIN = {
    "coroutine": attrgetter("cr_await"),
    "async_generator": attrgetter("ag_await"),
    "generator": attrgetter("gi_yieldfrom"),
    **dict.fromkeys(_WRAPPERS.split(), gc.get_referents),
    "list": itemgetter(0),
}
_GREENLET_SPAWN = "greenlet_spawn"
_FRAME_NAMES = {"coroutine": "cr_frame", "async_generator": "ag_frame", "generator": "gi_frame"}


def wait_of(task: TaskReference) -> Wait:
    read = AtomicRead()
    held = read.hold(result_of(task))
    loop_ids = read.copy(map(id, attribute(held, "_loop")))
    futures = read.hold(of_type(read.hold(attribute(held, "_fut_waiter")), _FUTURE_TYPES))
    futures = read.hold(compress(futures, map(eq, column(futures, "_state"), repeat("PENDING"))))
    references, ids = read.copy(map(weakref.ref, futures)), read.copy(map(id, futures))
    for_tasks = read.copy(are_of_type(futures, (asyncio.Task, _tasks_module._GatheringFuture)))

    coroutines = _hold_coroutines(read, held)
    found: Stack = read.copy(map(_CODE_AND_LINE, _frames_of(coroutines)))
    in_greenlet: Stack = read.copy(map(_CODE_AND_LINE, _hold_greenlet_frames(read, coroutines)))

    # A future that is written in Python is itself a generator, inside the innermost coroutine.
    innermost = read.hold(referents(last(read.hold(of_type(coroutines, CoroutineType)))))
    timers = read.copy(attribute(of_type(innermost, asyncio.TimerHandle), "_when"))
    uvloop_timers = of_type(innermost, _loaded_class("uvloop.loop", "TimerHandle"))
    uvloop_due = read.copy(map(methodcaller("when"), uvloop_timers))

    in_call = read.hold(referents(_named(coroutines, ANYIO_THREAD_CALL)))
    in_call = read.hold(chain(in_call, referents(of_type(in_call, CellType))))
    jobs = read.copy(map(id, of_type(in_call, _FUTURE_TYPES)))
    workers = read.copy(attribute(of_type(in_call, _anyio_worker_class()), "_ident"))
    limits = read.copy(attribute(of_type(in_call, anyio.CapacityLimiter), "_total_tokens"))
    read.run()

    found.reverse()
    if in_greenlet:
        at = [code.co_name for code, _ in found].index(_GREENLET_SPAWN)
        found[at:at] = in_greenlet
    is_sleeping = any(code is asyncio.sleep.__code__ for code, _ in found[:2])
    return Wait(
        loop_id=next(iter(loop_ids), None),
        stack=found,
        future=next(iter(references), None),
        future_id=next(iter(ids), None),
        is_for_tasks=any(for_tasks),
        # For a very short sleep uvloop sets no timer, and queues the call at once.
        timer_due_at=[*timers, *uvloop_due, 0.0][0] if is_sleeping else None,
        anyio_job=next(iter(jobs), None),
        anyio_thread=next(iter(workers), None),
        anyio_slots=next((each for each in limits if type(each) is int), None),
    )


def _hold_coroutines(read: AtomicRead, task: Iterable[Any]) -> Held:
    """Hold a task's chain of awaits, outermost first. It is empty if the task is running."""
    # If the outermost coroutine is suspended, so is everything that it awaits.
    outermost = read.hold(of_type(read.hold(attribute(task, "_coro")), CoroutineType))
    awaits = read.follow(where(outermost, "cr_suspended", True), _awaited_by, _MAX_FRAMES)
    return read.hold(compress(awaits, map(_FRAME_NAMES.__contains__, _type_names(awaits))))


def _named(coroutines: Held, name: str) -> Iterator[Any]:
    return compress(coroutines, map(eq, column(coroutines, "__name__"), repeat(name)))


def _frames_of(coroutines: Held) -> Iterator[Any]:
    names = map(_FRAME_NAMES.__getitem__, _type_names(coroutines))
    return not_none(map(getattr, coroutines, names, repeat(None)))


def _hold_greenlet_frames(read: AtomicRead, coroutines: Held) -> Held:
    """SQLAlchemy runs its plain code in a greenlet, whose frames no chain of awaits shows."""
    if "sqlalchemy" not in sys.modules:
        return []
    spawns = _named(coroutines, _GREENLET_SPAWN)
    greenlets = of_type(read.hold(referents(spawns)), _loaded_class("greenlet", "greenlet"))
    top = islice(attribute(greenlets, "gr_frame"), 1)
    return read.follow(top, partial(column, name="f_back"), _MAX_FRAMES)


def _awaited_by(awaits: Held) -> Iterator[Any]:
    return map(call, takewhile(bool, map(_NEXT_IN_CHAIN.get, _type_names(awaits))), awaits)  # type: ignore[arg-type]


def _type_names(objects: Held) -> Iterator[str]:
    return column(map(type, objects), "__name__")


def are_still_waiting(tasks: list[TaskReference], waits: list[Wait]) -> list[bool]:
    """Tell, for each task, whether it is in this wait still, and the future is not yet done."""
    read = AtomicRead()
    futures = read.hold(map(call, [wait.future or _DEAD_REFERENCE for wait in waits]))
    are_same = read.copy(map(is_, column(map(call, tasks), "_fut_waiter"), futures))
    states = read.copy(column(futures, "_state"))
    read.run()
    return [is_same and state == "PENDING" for is_same, state in zip(are_same, states, strict=True)]


# Variables. They are compared and measured, and never recorded.


def variables(subject: Subject, code: CodeType, paths: tuple[str, ...]) -> list[int | None]:
    """Read the frame of a library's function, on a thread's or a task's stack.

    Returns the id of its `self`, and then the whole number at each path, such as `self._limit`.
    """
    read = AtomicRead()
    if isinstance(subject, int):
        frames = _hold_frames(read, subject)
    else:
        coroutines = _hold_coroutines(read, result_of(subject))
        frames = read.hold(chain(_frames_of(coroutines), _hold_greenlet_frames(read, coroutines)))
    with _variables_in(read, frames, code) as held:
        found = [read.copy(map(id, not_none(map(methodcaller("get", "self"), held))))]
        for name, *attributes in (path.split(".") for path in paths):
            values = read.hold(attribute(map(methodcaller("get", name), held), *attributes))
            found.append(read.copy(of_type(values, int)))
    read.run()
    return [next(iter(each), None) for each in found]


@contextmanager
def _variables_in(read: AtomicRead, frames: Held, code: CodeType) -> Iterator[Held]:
    """Hold the `f_locals` of those frames that run this code, for the steps in the block."""
    frames = read.hold(where(frames, "f_code", code))
    yield read.hold(column(frames, "f_locals"))
    # Before Python 3.13 they are a copy, which the frame would keep with all that is in it. But a
    # debugger or a profiler writes that copy back to the frame, so for them it must stay whole.
    if sys.version_info < (3, 13) and not (threading.gettrace() or threading.getprofile()):
        read.copy(map(dict.clear, column(where(frames, "f_trace", None), "f_locals")))


def ids_at_hand(task: TaskReference) -> set[int]:
    """Return the ids of a suspended task's variables, and of the objects of its `with` blocks."""
    read = AtomicRead()
    values = read.hold(referents(_hold_coroutines(read, result_of(task))))
    # Before Python 3.14, a block keeps its object only through the bound `__aexit__` method.
    found = read.copy(map(id, chain(values, column(of_type(values, MethodType), "__self__"))))
    read.run()
    return set(found)


_CONTAINERS = list, tuple, dict, set
_NOT_FOLLOWED = type, ModuleType, FunctionType, CodeType, FrameType, *_FUTURE_TYPES
_MAX_REFERENTS, _REFERENT_DEPTH = 1024, 3


def ids_within_reach(subject: Subject) -> frozenset[int]:
    """Return the ids of what a task's variables, or a thread's arguments, lead to in few steps.

    What is still in a queue is left out, since nobody has taken it. For a thread, so is what is in
    a list or a set, and the answer then stays true while the thread lives.
    """
    read = AtomicRead()
    if isinstance(subject, int):
        thread = read.hold(not_none(map(_active_threads().get, [subject])))
        targets = read.hold(attribute(thread, "_target"))
        closures = attribute(of_type(targets, FunctionType), "__closure__")
        given = chain(attribute(thread, "_args"), attribute(thread, "_kwargs"), closures)
        level = read.hold(chain(thread, targets, referents(given)))
    else:
        level = read.hold(referents(_hold_coroutines(read, result_of(subject))))
    # Exact types only, since a subclass may have a `__len__` that is written in Python.
    followed = set(map(id, (tuple, dict) if isinstance(subject, int) else _CONTAINERS))
    found = [read.copy(map(id, level))]
    for _ in range(_REFERENT_DEPTH):
        is_followed = map(followed.__contains__, map(id, map(type, level)))
        containers = read.hold(compress(level, is_followed))
        small = compress(containers, map(gt, repeat(_MAX_REFERENTS), map(len, containers)))
        others = compress(
            level, map(not_, are_of_type(level, (*_CONTAINERS, deque, *_NOT_FOLLOWED)))
        )
        level = read.hold(islice(referents(chain(small, others)), _MAX_REFERENTS))
        found.append(read.copy(map(id, level)))
    read.run()
    return frozenset(flatten(found))
