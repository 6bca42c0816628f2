"""Timing generators. The step's clock runs, and it is current, only while it makes an item."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from .pytorch import is_compiling, synchronize
from .runs import UNTIMED, Step, StepRun, begin, sync_in_thread


def timed_generator(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        if is_compiling():
            return (yield from inner)
        run = begin(step, args)
        advance, value = inner.send, None
        try:
            while True:
                try:
                    item, finished = advance(value), False
                except StopIteration as stop:
                    item, finished = stop.value, True
                if step.sync is not None:
                    synchronize(step.sync)
                if finished:
                    break
                paused = run.pause()
                try:
                    advance, value = inner.send, (yield item)
                    run = run if run.resume(paused) else UNTIMED
                except BaseException as thrown:  # GeneratorExit too: that is how `close` works.
                    advance, value = inner.throw, thrown
                    run = run if run.resume(paused, thrown) else UNTIMED
        except BaseException as error:
            try:
                inner.close()  # Still open if `sync` raised.
            finally:
                run.fail(error)
                value = None  # It may be the exception, whose traceback holds this frame.
            raise
        run.end()
        return item

    return wrapper


def timed_async_generator(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        run = begin(step, args)
        advance = first_advance(inner)
        try:
            while True:
                try:
                    item, finished = await advance, False
                except StopAsyncIteration:
                    item, finished = None, True
                if step.sync is not None:
                    await sync_in_thread(step.sync)
                if finished:
                    break
                paused = run.pause()
                try:
                    advance = inner.asend((yield item))
                    run = run if run.resume(paused) else UNTIMED
                except BaseException as thrown:
                    advance = inner.athrow(thrown)
                    run = run if run.resume(paused, thrown) else UNTIMED
        except BaseException as error:
            try:
                await inner.aclose()
            finally:
                run.fail(error)
                del advance  # It may hold the exception, whose traceback holds this frame.
            raise
        run.end()

    return wrapper


def _end(run: StepRun, error: BaseException, *, was_thrown_in: bool) -> None:
    """The wrappers in pickles of version 0.2.0 call this. Today's leave it to `StepRun.fail`."""
    if was_thrown_in:
        run.end()
    else:
        run.fail(error)


def first_advance(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Return the first `asend` of `inner`, without letting the event loop learn of `inner`.

    At shutdown the loop closes all the generators that it knows, concurrently. It would close
    `inner` while the wrapper is closing it too, which raises RuntimeError.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
