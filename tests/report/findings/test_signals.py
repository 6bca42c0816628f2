"""The verdict from the signals that are always on, and from a scrape."""

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import MODEL, histogram, line, log, sample, scrape

STEPS = {"fetch": [80] * 50, "predict": [20] * 50}
HELD = scrape([100] * 50, STEPS, lag=90 * 50, ticks=[90] * 10)


def causes(**seconds):
    return "".join(
        sample("cause_seconds_total", value, **MODEL, step="predict", cause=name)
        for name, value in seconds.items()
    )


@pytest.mark.parametrize(
    "source", [log(*[line(ms=100, steps={"fetch": 80, "predict": 20}, lag=90)] * 50), HELD]
)
def test_a_step_that_awaits_a_held_loop_is_not_blamed(report, save, source):
    model = report.model(save(source))
    verdict = model["verdict"]
    assert (verdict["cause"], verdict["step"], verdict["alarm"]) == ("event_loop", None, True)
    assert verdict["share"] == approx(0.9)
    for words in ("loop was held", "await are inflated", "diagnose=True", "STEPWATCH_DIAGNOSE=1"):
        assert words in verdict["sentence"]
    assert "fetch" not in str([verdict, model["bottleneck"]])


def test_a_tail_that_awaits_a_held_loop_is_not_blamed_on_the_step(report, save):
    usual, slow = line(ms=20, steps={"fetch": 20}), line(ms=220, steps={"fetch": 220}, lag=200)
    model = report.model(save(log(*[usual] * 490, *[slow] * 10)))
    assert (model["verdict"]["alarm"], model["tail"]["verdict"]["cause"]) == (False, "event_loop")
    assert "fetch" not in model["tail"]["sentence"]


@pytest.mark.parametrize(
    "source",
    [
        scrape([20] * 50, {"fetch": [20] * 50}, ticks=[8000]),
        scrape([8000] + [20] * 50, {"fetch": [8000] + [20] * 50}, lag=8000, ticks=[8000]),
        log(line(ms=8000, lag=8000), *[line(ms=20, at=9)] * 50),
    ],
    ids=["before requests", "in a request", "in a log"],
)
def test_a_stall_at_start_up_raises_no_alarm(report, save, source):
    verdict = report.model(save(source))["verdict"]
    assert (verdict["cause"], verdict["alarm"]) == (None, False)


def test_a_stall_at_start_up_hides_no_later_fault(report, save):
    source = scrape([100] * 50, STEPS, lag=90 * 50, ticks=[8000] + [90] * 10)
    assert report.model(save(source))["verdict"]["cause"] == "event_loop"


def test_long_collections(report, save):
    source = scrape([2000] * 8, lag=16000, ticks=[2000] * 3)
    model = report.model(save(source + histogram("gc_pause", [2000] * 3, generation=2)))
    assert model["verdict"]["cause"] == "gc"
    assert "3 pauses of over 100 ms" in model["notes"][0]


def test_work_that_waits_for_threads(report, save):
    source = scrape([100] * 50, {"predict": [20] * 50})
    sentence = report.model(save(source))["verdict"]["sentence"]
    assert ("outside any step" in sentence, sentence.count("diagnose=True")) == (True, 1)
    model = report.model(save(source + sample("thread_pool_waiting", 10, pool="anyio")))
    assert model["verdict"]["cause"] == "thread_pool"
    assert "10 calls waited for a thread of anyio's pool" in model["notes"][0]


def test_a_scrape_with_diagnosis_names_the_step_and_its_route(report, save):
    source = HELD + histogram("server_queue", [100] * 10, **MODEL)
    source += causes(server_queue=1, event_loop=2, blocked=0.5)
    source += sample("event_loop_held_seconds_total", 1, route="/p", step="predict")
    model = report.model(save(source))
    verdict = model["verdict"]
    assert (verdict["cause"], verdict["step"], verdict["route"]) == ("event_loop", "predict", "/p")
    assert (verdict["share"], verdict["function"]) == (approx(0.9), None)
    assert "for about 20.0 ms a call" in verdict["sentence"]
    assert (model["total"]["mean_seconds"], model["total"]["p50_seconds"]) == (approx(0.2), None)
    assert model["shares"] == approx({"(server queue)": 0.5, "fetch": 0.4, "predict": 0.1})


def test_a_wait_at_the_server_is_not_the_loops_unless_it_was_held(report, save):
    source = scrape([100] * 50, STEPS) + histogram("server_queue", [100] * 50, **MODEL)
    verdict = report.model(save(source + causes(server_queue=5, awaiting=5)))["verdict"]
    assert (verdict["cause"], verdict["share"]) == ("server_queue", approx(0.5))


def test_requests_with_no_model_are_shown_together(report, save):
    def requests(route, ms):
        return histogram("request_duration", [ms] * 10, model_name="", route=route, outcome="ok")

    model = report.model(save(requests("/a", 10) + requests("/b", 30) + requests("/health", 1)))
    assert (model["model_name"], model["route"], model["inference"]) == (None, None, False)
    assert (model["requests"], model["total"]["mean_seconds"]) == (20, approx(0.02))
    assert report.model(save(HELD + requests("/a", 10)))["model_name"] == "m"


def test_a_short_tail_on_a_held_loop_is_not_blamed_on_the_step_either(report, save):
    def waiting(ms):
        return line(ms=ms + 20, steps={"fetch": ms, "predict": 20}, lag=ms)

    tail = report.model(save(log(*[waiting(100)] * 485, *[waiting(150)] * 15)))["tail"]
    assert tail["verdict"]["cause"] == "event_loop"
    assert "fetch" not in tail["sentence"]


@pytest.mark.parametrize("source", [log(*[line(ms=50)] * 10), scrape([50] * 10)])
def test_with_no_steps_no_bottleneck_is_named(report, save, source):
    model = report.model(save(source))
    assert model["bottleneck"] is None
    assert model["verdict"]["sentence"].startswith("No steps are timed")
    assert model["verdict"]["sentence"].count("diagnose=True") == 1
