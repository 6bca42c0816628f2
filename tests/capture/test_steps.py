"""A step is one sample, and the code that it times behaves as it did."""

import asyncio
import builtins
import contextvars
import gc
import inspect
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial

import anyio
import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from stepwatch import configure, current_request_id, request, step, timed_step
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import capture
from support import Scrape, call, run_script


@pytest.fixture
def seen(clock):
    with capture(clock=clock) as seen:
        yield seen


def samples(seen):
    return [(each.name, each.duration) for each in seen.steps]


@pytest.mark.anyio
async def test_a_coroutine_keeps_its_kind_and_signature():
    @timed_step
    async def predict(count: int = 1):
        await anyio.sleep(0.05)
        return count

    app = FastAPI()
    app.get("/")(predict)
    with capture() as seen:
        assert (await call(app, path="/?count=3")).body == b"3"
    assert inspect.iscoroutinefunction(predict)
    assert seen.steps[0].duration >= 0.049  # An event loop may wake a tick early.


def test_every_kind_of_method(seen, clock):
    class Handler:
        @timed_step
        def plain(self):
            clock.advance(1)

        @timed_step
        @classmethod
        def above_class(cls):
            return cls

        @classmethod
        @timed_step("renamed")
        def below_class(cls):
            return cls

        @timed_step
        @staticmethod
        def static(value):
            return value

    handler = Handler()
    handler.plain()
    assert (handler.above_class(), Handler.below_class(), handler.static(7)) == (
        Handler,
        Handler,
        7,
    )
    assert samples(seen) == [("plain", 1), ("above_class", 0), ("renamed", 0), ("static", 0)]


def test_a_generator_leaves_out_its_consumers_time(seen, clock):
    @timed_step
    def generate():
        for item in range(3):
            clock.advance(2)
            yield item

    assert inspect.isgeneratorfunction(generate)
    for _ in generate():
        with step("consume"):
            clock.advance(100)
    assert samples(seen) == [("consume", 100)] * 3 + [("generate", 6)]
    assert [each.parent for each in seen.steps] == [None] * 4


def test_a_generator_passes_on_send_throw_close_and_its_return_value(seen):
    closed = []

    @timed_step
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            return "caught"
        finally:
            closed.append(True)

    first, second, third = echo(), echo(), echo()
    assert [next(first), first.send("hi"), next(second), next(third)] == [
        "ready",
        "hi",
        "ready",
        "ready",
    ]
    with pytest.raises(StopIteration, match="caught"):
        first.throw(KeyError())
    second.close()
    with pytest.raises(ValueError, match="mine"):
        third.throw(ValueError("mine"))
    assert closed == [True] * 3
    assert [each.error_type for each in seen.steps] == [None] * 3  # It raised none of them.


@pytest.mark.anyio
async def test_an_async_generator(seen, clock):
    @timed_step
    async def generate():
        try:
            for _ in range(3):
                with step("inner"):
                    clock.advance(2)
                    got = yield "item"
            yield got
        except KeyError:
            yield "caught"

    assert inspect.isasyncgenfunction(generate)
    stream = generate()
    for value in (None, 1, 2):
        assert await stream.asend(value) == "item"
        clock.advance(100)
    assert [await stream.asend("last"), await stream.athrow(KeyError())] == ["last", "caught"]
    assert [item async for item in stream] == []
    assert samples(seen)[-1] == ("generate", 6)
    assert [each.parent for each in seen.steps] == ["generate"] * 3 + [None]


@pytest.mark.anyio
async def test_an_async_generator_closed_in_another_task(seen, caplog):
    @timed_step
    async def generate():
        with step("inner"):
            try:
                yield
            finally:
                await anyio.sleep(0)

    async def close():
        await stream.aclose()

    stream = generate()
    await anext(stream)
    with step("consumer"):
        pass
    async with anyio.create_task_group() as group:
        group.start_soon(close)
    assert [(s.name, s.parent, s.error_type) for s in seen.steps] == [
        ("consumer", None, None),
        ("inner", "generate", None),
        ("generate", None, None),
    ]
    assert caplog.records == []


def test_an_async_generator_left_for_the_loop_to_close(seen, caplog):
    @timed_step
    async def generate():
        try:
            yield
        finally:
            await asyncio.sleep(0.01)

    async def main():
        await anext(stream := generate())
        return stream

    asyncio.run(main())
    assert (len(seen.steps), caplog.records) == (1, [])


@pytest.mark.anyio
async def test_a_function_that_returns_a_coroutine_is_timed_while_awaited(seen, clock):
    async def work():
        clock.advance(2)
        return "done"

    @timed_step
    def predict():
        clock.advance(1)
        return work()

    pending = predict()
    clock.advance(100)
    assert await pending == "done"
    assert samples(seen) == [("predict", 3)]


@pytest.mark.anyio
async def test_failures_are_samples_and_cancellation_is_no_error():
    exporter = PrometheusExporter()
    configure(exporters=[exporter])

    @timed_step
    async def predict(error=None):
        if error:
            raise error
        await anyio.sleep_forever()

    with pytest.raises(KeyError):
        await predict(KeyError())
    with anyio.move_on_after(0):
        await predict()
    page = Scrape(exporter.render())
    assert page.total("request_predict_seconds_count") == 2
    assert page.by("stepwatch_step_errors_total", "error_type") == {"KeyError": 1}


@pytest.mark.anyio
async def test_parallel_steps_are_not_each_others_parents(seen):
    block = step("fetch")

    async def fetch(seconds):
        with block:
            await anyio.sleep(seconds)

    with request(), step("preprocess"):
        async with anyio.create_task_group() as group:
            group.start_soon(fetch, 0.001)
            group.start_soon(fetch, 0.01)
    assert [each.parents for each in seen.steps] == [(), ("preprocess",), ("preprocess",)]


def test_closing_an_old_generator_leaves_the_current_request_alone(seen):
    def stream():
        with step("stream"):
            yield

    with request("a"):
        next(old := stream())
    with request("b"):
        old.close()
        assert current_request_id() == "b"


class Base:
    @timed_step
    def predict(self, value=None):
        return self


def test_an_override_that_calls_its_base_is_one_sample(seen):
    class Override(Base):
        @timed_step
        def predict(self):
            return super().predict()

    Override().predict()
    assert len(seen.steps) == 1


def test_another_objects_step_of_the_same_name_counts_but_not_twice_for_kserve():
    class Ensemble:
        @timed_step
        def predict(self):
            Base().predict()
            with step("inference"):
                pass

    exporter = PrometheusExporter()
    configure(exporters=[exporter])
    Ensemble().predict()
    page = Scrape(exporter.render())
    assert page.by("stepwatch_step_duration_seconds_count", "step") == {
        "predict": 2,
        "inference": 1,
    }
    assert page.total("request_predict_seconds_count") == 1


def test_a_step_in_a_bare_thread_pool_has_no_id(seen):
    with ThreadPoolExecutor(1) as pool:
        for request_id in "ab":
            with request(request_id):
                pool.submit(Base().predict).result()
    assert [each.request_id for each in seen.steps] == [None, None]


@pytest.mark.large
@pytest.mark.usefixtures("no_maintenance")
def test_a_request_does_not_keep_its_100_000_steps():
    exporter, tick = PrometheusExporter(), timed_step("tick")(lambda: None)
    configure(exporters=[exporter])
    with request():
        gc.collect()
        before = sys.getallocatedblocks()
        for _ in range(100_000):
            tick()
        assert sys.getallocatedblocks() - before < 10_000
    assert Scrape(exporter.render()).total("stepwatch_step_duration_seconds_count") == 100_000


def test_steps_past_the_listed_ones_are_in_the_totals(seen, clock):
    with request():
        for _ in range(300):
            with step("tick"):
                clock.advance(1)
    [record] = seen.requests
    assert (len(record.steps), len(seen.steps)) == (256, 300)
    assert (record.step_totals, record.steps_span) == ({"tick": 300}, 300)


@pytest.mark.server
def test_with_no_recorder_steps_only_run_and_warn_once(tmp_path):
    source = """
        import os, sys, threading
        before = os.listdir("/dev/fd")
        import stepwatch
        assert (threading.active_count(), os.listdir("/dev/fd")) == (1, before)
        assert not [name for name in sys.modules if name.startswith("opentelemetry")]
        for _ in range(3):
            with stepwatch.request() as id, stepwatch.batch([stepwatch.enqueue()]):
                with stepwatch.step("a"):
                    assert stepwatch.timed_step(len)(id) == 36
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(30)  # The one that logs the warning.
        stepwatch.configure(metrics_address="127.0.0.1:1")
        assert (threading.active_count(), os.listdir("/dev/fd")) == (1, before)
    """
    assert run_script(tmp_path, source).stderr.count("configure()") == 1


@pytest.mark.server
def test_decorated_functions_keep_their_types(tmp_path):
    source = """
        from mypy import api
        code = '''
        from collections.abc import Coroutine
        from typing import Any, assert_type
        from starlette.applications import Starlette
        from stepwatch import instrument, timed_step

        class Handler:
            @timed_step
            def plain(self, x: int) -> str: return ""
            @timed_step("name")
            async def named(self, x: int) -> bytes: return b""
            @timed_step
            @staticmethod
            def static(x: int) -> int: return x

        assert_type(Handler().plain(1), str)
        pending = assert_type(Handler().named(1), Coroutine[Any, Any, bytes])
        assert_type(Handler.static(1), int)
        assert_type(instrument(Starlette(), model_name="m"), Starlette)
        Handler().plain("no")  # type: ignore[arg-type]
        instrument(Starlette(), model="m")  # type: ignore[call-arg]
        '''
        print(api.run(["--strict", "-c", code])[0])
    """
    assert run_script(tmp_path, source).stdout.startswith("Success")


def test_quoted_annotations_resolve_in_the_wrappers_globals():
    """That is where older releases of FastAPI look."""

    @timed_step
    def predict(body: "BaseModel"):
        return body

    assert (predict.__globals__["BaseModel"], predict(3)) == (BaseModel, 3)


def test_two_functions_with_one_step_name_are_two_samples(seen):
    @timed_step("fetch")
    def from_disk(key): ...

    @timed_step("fetch")
    def from_cache(key):
        from_disk(key)

    from_cache("key")
    assert sorted(each.parents for each in seen.steps) == [(), ("fetch",)]


@pytest.mark.parametrize("block", [request, partial(step, "predict")])
def test_a_block_passes_on_an_exception_that_is_frozen(seen, block):
    @dataclass(frozen=True)
    class Refused(Exception):
        reason: str

    with pytest.raises(Refused), block():
        raise Refused("no")


@pytest.mark.parametrize(("name", "expected"), [("", "unknown"), (None, "unknown"), (7, "7")])
def test_a_blocks_model_is_never_a_reason_to_raise(seen, name, expected):
    with request(model_name=name, model_version=1), step("x", model_name=name, model_version=1):
        pass
    assert (seen.requests[0].model_name, seen.steps[0].model_name) == (expected, expected)


def test_a_task_that_starts_its_successor_keeps_no_history():
    from stepwatch._capture.context import current

    configure()
    runs = []

    @timed_step
    async def tick(left, done):
        runs.append(current.get())
        if left:
            runs[-1] = weakref.ref(runs[-1])
            return asyncio.get_running_loop().create_task(tick(left - 1, done)) and None
        gc.collect()
        done.set_result((sum(run() is not None for run in runs[:-1]), len(runs[-1].parents)))

    async def main():
        await tick(500, done := asyncio.Future())
        return await done

    alive, parents = asyncio.run(main())
    assert alive <= 2
    assert parents <= 32


def test_a_cached_function_keeps_its_controls(seen):
    predict = timed_step("predict")(lru_cache(abs))
    predict(-1), predict(-1)
    assert predict.cache_info().hits == 1
    predict.cache_clear()
    assert predict.cache_info().hits == 0


def test_a_block_in_a_generator_leaves_out_the_consumers_time(seen, clock):
    @timed_step
    def generate():
        for name in ("first", "second"):
            with step(name):
                clock.advance(1)
                yield

    items = generate()
    for _ in range(3):  # A server asks for each item in a new context.
        contextvars.copy_context().run(next, items, None)
        clock.advance(10)
    assert samples(seen) == [("first", 1), ("second", 1), ("generate", 2)]
    assert seen.steps[1].parents == ("generate",)


@pytest.mark.parametrize("decorate", [timed_step, lambda function: function])
def test_a_block_in_an_abandoned_generator_ends_with_its_request(seen, clock, decorate):
    @decorate
    def generate():
        with step("decode"):
            clock.advance(1)
            yield

    items = generate()
    with pytest.raises(ConnectionError), request():  # noqa: PT012
        contextvars.copy_context().run(next, items)
        raise ConnectionError
    clock.advance(100)
    items.close()
    assert [each.duration for each in seen.steps if each.name == "decode"] == [1]


def test_a_generator_that_outlives_the_reply_is_in_the_record_and_counts_once(seen, clock):
    @timed_step
    def generate():
        for _ in range(3):
            clock.advance(1)
            yield

    with request():
        next(items := generate())
        clock.advance(10)
    list(items)
    assert (seen.requests[0].step_totals, samples(seen)) == ({"generate": 1}, [("generate", 3)])


def test_a_modules_own_globals_cannot_break_its_timed_functions(seen):
    names = [*dir(builtins), "begin", "step", "sync", "modules", "function"]
    function = eval("lambda: 1 / 0", dict.fromkeys(set(names) - {"__name__"}))
    with pytest.raises(ZeroDivisionError):
        timed_step("predict")(function)()
    assert timed_step("predict", sync=list)(eval("lambda: 3", function.__globals__))() == 3
    assert [each.error_type for each in seen.steps] == ["ZeroDivisionError", None]
