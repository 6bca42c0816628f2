"""Which open requests are stuck, on a fake clock."""

import pytest

from stepwatch import configure
from stepwatch._capture.request import Request
from stepwatch._core.records import Frame
from stepwatch._diagnosis.frames import Location
from stepwatch._diagnosis.owners import profile_of
from stepwatch._diagnosis.profile import Blame, Charge
from stepwatch._live.open_requests import OpenRequests

FETCH = Frame("fetch", "app.py", 7)
AWAITING = Blame("awaiting", location=Location(FETCH, (Frame("ask", "app.py", 2), FETCH)))


@pytest.fixture
def pipeline(clock):
    with configure(clock=clock) as recorder:
        yield recorder._pipeline


@pytest.fixture
def watched(pipeline):
    return OpenRequests(pipeline)


def begin(pipeline, route="/ask", blame=AWAITING):
    request = Request(pipeline, "id-1")
    profile_of(request).route = route
    profile_of(request).charge(Charge(None, 1.0, [(blame, 1.0)]), 0.0)
    return request


@pytest.mark.parametrize(
    ("usual", "has_replied", "seconds"),
    [(0.05, False, 5), (20, False, 80), (0.05, True, 5), (None, False, 5), (None, True, 60)],
)
def test_when_a_request_is_stuck(pipeline, watched, clock, usual, has_replied, seconds):
    watched.learn("/other", "m", 1000)
    if usual:
        watched.learn("/ask", "m", usual)
    begin(pipeline).status = 200 if has_replied else None
    clock.advance(seconds - 0.5)
    assert [each.is_stuck for each in watched.groups()] == [False]
    clock.advance(0.5)
    [group] = watched.groups()
    assert group.is_stuck
    assert ("has been stuck" in group.warning()) == (usual is not None)


def test_a_first_request_that_computes_may_be_loading_a_model(pipeline, watched, clock):
    begin(pipeline, blame=AWAITING._replace(cause="running"))
    clock.advance(59)
    assert [each.is_stuck for each in watched.groups()] == [False]
    clock.advance(1)
    assert [each.is_stuck for each in watched.groups()] == [True]


def test_a_slow_model_is_not_judged_by_a_quick_one_on_its_route(pipeline, watched, clock):
    watched.learn("/ask", "slow", 20)
    for _ in range(200):
        watched.learn("/ask", "quick", 0.05)
    for name in ("quick", "slow"):
        begin(pipeline).model = name, "1"
    begin(pipeline)  # Its model is not known yet.
    clock.advance(15)
    found = {each.model: (each.is_stuck, each.usual_seconds) for each in watched.groups()}
    assert found == {("quick", "1"): (True, 0.05), ("slow", "1"): (False, 20), None: (False, 20)}


def test_a_new_model_has_no_usual_time(pipeline, watched):
    watched.learn("/ask", "quick", 0.05)
    begin(pipeline).client_model = "new", "1"
    assert [(each.model, each.usual_seconds) for each in watched.groups()] == [(None, None)]


def test_a_stream_is_stuck_only_once_it_stops_sending(pipeline, watched, clock):
    watched.learn("/ask", "m", 0.1)
    request = begin(pipeline)
    for _ in range(100):
        clock.advance(1)
        request.reply_bytes += 10
        assert watched.look() == 0
    assert [(each.is_stuck, each.oldest_seconds) for each in watched.groups()] == [(False, 100)]
    clock.advance(7)
    assert watched.look() == 7
    assert [(each.is_stuck, each.quiet_seconds) for each in watched.groups()] == [(True, 7)]
    request.finish(200)
    assert (watched.look(), watched.groups()) == (0, [])


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        pytest.param({}, 0, id="a feed of events"),
        pytest.param({"inference": True, "method": "GET"}, 0, id="a feed under the launcher"),
        pytest.param({"status": None}, 600, id="no reply yet"),
        pytest.param({"inference": True, "method": "POST"}, 600, id="an inference route"),
        pytest.param({"first_step_at": 0.0}, 600, id="a step"),
    ],
)
def test_only_a_models_stream_raises_the_gauge_by_idling(pipeline, watched, clock, facts, expected):
    request = begin(pipeline)
    for name, value in {"status": 200, **facts}.items():
        setattr(request, name, value)
    watched.look()
    clock.advance(600)
    assert watched.look() == expected


def test_one_moment_does_not_hide_where_requests_are_stuck(pipeline, watched, clock):
    watched.learn("/ask", "m", 0.1)
    requests = [begin(pipeline) for _ in range(3)]
    requests[0].profile.charge(Charge(None, 0.01, [(Blame("cpu_wait"), 1.0)]), 0.0)
    clock.advance(8)
    assert [each.warning() for each in watched.groups()] == [
        "Request id-1 has been stuck for 8 s (route '/ask'). The cause is 'awaiting', in fetch "
        "(app.py:7). It is one of 3 at that line.\n"
        '  File "app.py", line 2, in ask\n'
        '  File "app.py", line 7, in fetch'
    ]


def test_requests_past_the_limit_on_groups_still_count(pipeline, watched):
    for number in range(80):
        begin(pipeline, route=f"/{number}")
    groups = watched.groups()
    assert (len(groups), sum(each.count for each in groups)) == (51, 80)
