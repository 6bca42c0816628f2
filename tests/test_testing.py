import time

import anyio
import pytest

from stepwatch import configure, instrument, step
from stepwatch.testing import capture, forbid_blocking, sequential_ids
from support import answer, call, scrape


@pytest.mark.anyio
async def test_capture_borrows_an_instrumented_app_and_gives_it_back(clock):
    async def app(scope, receive, send):
        with step("predict"):
            clock.advance(2)
        await answer(send)

    app = instrument(app)
    for _ in range(3):
        await call(app)
    with capture(app, clock=clock, new_id=sequential_ids()) as seen:
        await call(app)
    assert len((await call(app)).header("x-request-id")[0]) == 36
    assert [(r.request_id, r.step_totals) for r in seen.requests] == [("req-1", {"predict": 2})]
    assert (await scrape(app)).total("request_predict_seconds_count") == 5


def test_capture_with_no_app_restores_the_recorder_before_it(seen):
    configure(exporters=[seen])
    with capture() as inside, step("inside"):
        pass
    with step("after"):
        pass
    assert [[each.name for each in kept.steps] for kept in (inside, seen)] == [
        ["inside"],
        ["after"],
    ]


def test_misuse_is_refused(clock):
    with pytest.raises(TypeError, match="result of instrument"), capture(print):
        pass
    with pytest.raises(ValueError, match="only moves forward"):
        clock.advance(-1)


def hold_the_loop(seconds):
    time.sleep(seconds)


async def blocks_or_awaits(scope, receive, send):
    if scope["path"] == "/blocks":
        hold_the_loop(0.5)
    await anyio.to_thread.run_sync(hold_the_loop, 0.4)
    await answer(send)


@pytest.mark.realtime
def test_forbid_blocking_names_the_line_that_blocks():
    app, line = instrument(blocks_or_awaits), hold_the_loop.__code__.co_firstlineno + 1
    with forbid_blocking(app, max_seconds=0.3):
        anyio.run(call, app, "GET", "/awaits")
    with (
        pytest.raises(AssertionError, match=rf"in hold_the_loop \(\S*test_testing.py:{line}\)"),
        forbid_blocking(app, max_seconds=0.3),
    ):
        anyio.run(call, app, "GET", "/blocks")
    with forbid_blocking(app, max_seconds=0.3):  # That stall is not this block's.
        anyio.run(call, app, "GET", "/awaits")
    with capture(app) as seen:
        anyio.run(call, app, "GET", "/awaits")
    assert seen.requests[0].causes is None


def test_forbid_blocking_does_not_pass_where_it_cannot_see():
    app = instrument(blocks_or_awaits)
    with pytest.raises(RuntimeError, match="needs asyncio"), forbid_blocking(app):
        anyio.run(call, app, "GET", "/awaits", backend="trio")
