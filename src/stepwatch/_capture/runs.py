"""Beginning a run of a step: finding whose it is, inside a request or outside any."""

import logging
from collections.abc import Callable
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from .._core.pipeline import Pipeline
from .call import Call, Paused, Run, Step, get_frame, set_frame

BLOCK = (object(),)
"""The arguments of a `with step()` block."""

_MAX_PARENTS = 32
_sync_threads: RunVar[anyio.CapacityLimiter] = RunVar("stepwatch_sync_threads")


class Idle(Call):
    """Stands in for a request, for a recorder's steps outside any."""

    done = True

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline, None)
        self.room, self.before_steps = 0, 0.0

    def take(self, run: Run) -> None:
        self.pipeline.protect(self._record, run)

    def _record(self, run: Any) -> None:
        pipeline = self.pipeline
        if not pipeline.started:
            pipeline.start()
        run.labels = self.labels_of(run)
        pipeline.emit_step(run)
        if pipeline.only and not run.unusual:
            pipeline.cache[run.name] = pipeline.only._step_shortcut(run)


class _Placed(Run):
    def end(self) -> None:
        Run.end(self)  # `super()` costs as much again.
        # The token holds the outer run, so a task that starts its own successor would keep all.
        del self.token


class _Traced(Run):
    def end(self) -> None:
        pipeline, clock = self.call.pipeline, self.call.clock
        stop = clock()
        if tracer := pipeline.tracer:
            self.duration = stop - self.began
            pipeline.guard(tracer.step_ended, self)
        self.skip(clock() - stop)
        Run.end(self)
        del self.token


class _Untimed(Run):
    """For code that is only to run."""

    def end(self) -> None:
        pass

    def pause(self) -> Paused:
        return {}

    def fail(self, error: BaseException) -> None:
        pass


UNTIMED = _Untimed()

_newest: Any = UNTIMED  # Like a recorder's idle call, it has `quick`.
_warned = False


def make_newest(idle: Call | None) -> Call | None:
    """Send steps outside any request to this recorder's idle call. Returns the one before."""
    global _newest
    before, _newest = _newest, idle or UNTIMED
    return None if before is UNTIMED else before


def idle_call(call: Call | None) -> Call | None:
    """Return what stands in for a request, when `call` is over or there is none."""
    global _warned
    idle: Call = call.pipeline.idle if call else _newest
    if isinstance(idle, Call):
        if not idle.pipeline.started:
            idle.pipeline.start()
        return idle
    if not _warned:
        _warned = True
        logging.getLogger("stepwatch").warning(
            "Nothing is recorded in this process until it calls instrument() or configure()."
        )
    return None


def begin(step: Step, args: tuple[Any, ...]) -> Run:
    """Start the clock, and make the run current."""
    call: Any = get_frame() or _newest
    if step.plain_name in call.quick:
        run = Run()
        run.step = step
        run.call = call
    else:
        run = _placed(step, args)
        if run is UNTIMED:
            return run
        call = run.call
    run.args = args
    run.token = set_frame(run)
    clock = call.clock
    run.began = now = clock()
    if call.before_steps is None:
        call.before_steps = now - call.began - call.body_read
        call.inference = True
    return run


def _placed(step: Step, args: tuple[Any, ...]) -> Run:
    """Make a run that is nested, traced, new by name, late, or has a model of its own."""
    call = get_frame()
    parents: tuple[str, ...] = ()
    if isinstance(call, Run):
        outer, call = call, call.call
        if (outer_args := outer.args) is not None:
            if outer.step.name == step.name and _continues(outer.step, outer_args, step, args):
                return UNTIMED
            parents = (*outer.parents, outer.name)[-_MAX_PARENTS:]
    if call is None or call.closed or call is call.pipeline.idle:
        call = idle_call(call)
        if call is None:
            return UNTIMED
    pipeline = call.pipeline
    run = _Traced() if pipeline.tracer else _Placed()
    run.step, run.call, run.parents = step, call, parents
    if (name := pipeline.labeler.steps.admit(step.name)) != step.name:
        run.step = Step(name, step.model)
    if parents or step.model:
        run.unusual = call.unusual = True
        if call.request_id:
            call.step_model = call.step_model or step.model
    if pipeline.tracer:
        pipeline.guard(pipeline.tracer.step_began, run)
    return run


def _continues(outer: Step, outer_args: tuple[Any, ...], step: Step, args: tuple[Any, ...]) -> bool:
    """Tell an override's call of its base method from recursion, or from another object's step."""
    return (
        step is not outer
        and step.function_name == outer.function_name
        and step.model in (None, outer.model)
        and args is not BLOCK
        and (args[0] if args else None) is (outer_args[0] if outer_args else None)
    )


async def sync_in_thread(sync: Callable[[], object]) -> None:
    """Wait for a device without blocking the loop, or queueing behind the app's own threads."""
    if (limiter := _sync_threads.get(None)) is None:
        _sync_threads.set(limiter := anyio.CapacityLimiter(256))
    await anyio.to_thread.run_sync(sync, limiter=limiter)
