"""A step round a dependency's `yield` has the dependency's own time and errors, however written."""

from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
import pytest
from fastapi import Depends, FastAPI, HTTPException

from stepwatch import instrument, step, timed_step
from support import call

pytestmark = pytest.mark.anyio


@contextmanager
def own_manager(name):
    with step(name):
        yield


def dependencies(clock, close=lambda: None):
    """Return each way to write a step "session" that takes 1 second to open and 2 to close."""

    @contextmanager
    def session():
        clock.advance(1)
        try:
            yield "the session"
        finally:
            clock.advance(2)
            close()

    def plain():
        with step("session"), session() as value:
            yield value

    async def awaiting():
        with step("session"):
            await anyio.lowlevel.checkpoint()
            with session() as value:
                yield value

    async def async_block():
        async with step("session"):
            with session() as value:
                yield value

    async def among_others():
        with step("before"):
            pass
        with step("outer"), step("session"), session() as value:
            yield value

    def through_a_helper():
        with own_manager("session"), session() as value:
            yield value

    @timed_step("session")
    def decorated():
        with session() as value:
            yield value

    each = (plain, awaiting, async_block, among_others, through_a_helper, decorated)
    return {function.__name__: function for function in each} | {
        "in_a_timed_generator": timed_step("outer")(plain),
        "in_a_timed_async_generator": timed_step("outer")(awaiting),
    }


def serving(dependency, clock, seen, error=None):
    app = FastAPI()

    @app.get("/")
    async def endpoint(value=Depends(dependency)):  # noqa: B008
        clock.advance(10)
        with step("predict"):
            clock.advance(20)
        if error:
            raise error
        return value

    return instrument(app, exporters=[seen], clock=clock)


@pytest.mark.parametrize("error", [None, KeyError(), HTTPException(503)], ids=repr)
@pytest.mark.parametrize("style", dependencies(None))
async def test_it_gets_neither_the_endpoints_time_nor_its_error(clock, seen, style, error):
    app, raised = serving(dependencies(clock)[style], clock, seen, error), None
    try:
        reply = await call(app)
        assert reply.status == 503 if error else reply.body == b'"the session"'
    except KeyError as caught:
        raised = caught
    assert raised is (error if isinstance(error, KeyError) else None)
    steps = sorted((each.name, each.duration) for each in seen.steps if each.name != "before")
    assert steps in (
        [("predict", 20), ("session", 3)],
        [("outer", 3), ("predict", 20), ("session", 3)],
    )
    assert {each.error_type for each in seen.steps} == {None}
    assert [each.parents for each in seen.steps if each.name == "predict"] == [()]


@pytest.mark.parametrize("style", dependencies(None))
async def test_its_own_error_is_its_own(clock, seen, style):
    with suppress(ZeroDivisionError):
        await call(serving(dependencies(clock, lambda: 1 / 0)[style], clock, seen, KeyError()))
    assert [each.error_type for each in seen.steps if each.name == "session"] == [
        "ZeroDivisionError"
    ]


async def test_the_apps_own_context_manager_still_times_its_body(clock, seen):
    @asynccontextmanager
    async def own_async_manager():
        with step("async"):
            yield

    async def dependency():
        with own_manager("in the dependency"):
            clock.advance(1)
        yield

    app = FastAPI()

    @app.get("/", dependencies=[Depends(dependency)])
    async def endpoint():
        async with own_async_manager():
            with own_manager("plain"):
                clock.advance(2)
                raise KeyError

    with pytest.raises(KeyError):
        await call(instrument(app, exporters=[seen], clock=clock))
    assert [(each.name, each.duration, each.error_type) for each in seen.steps] == [
        ("in the dependency", 1, None),
        ("async", 2, "KeyError"),
        ("plain", 2, "KeyError"),
    ]
