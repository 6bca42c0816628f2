"""Planted causes, and time that must not count twice."""

import math
import re
from contextvars import copy_context

import pytest
from pytest import approx  # noqa: PT013

from stepwatch import batch, enqueue, mark_failed, report_tokens, request, step

every_source = pytest.mark.parametrize("source", ["json", "latency", "scrape"])
logs = pytest.mark.parametrize("source", ["json", "latency"])
with_nesting = pytest.mark.parametrize("source", ["json", "scrape"])


def without_self_times(scrape):
    """Return a scrape as release 0.1.0 gave it."""
    return re.sub(r".*step_(shared|excluded)_.*\n", "", scrape.read_text())


def wait(traffic, ms):
    ticket = enqueue()
    traffic.spend(ms)
    ticket.close()


def opened(name):
    """Start a step as another task would, and return what ends it."""
    context, block = copy_context(), step(name)
    context.run(block.__enter__)
    return lambda: context.run(block.__exit__, None, None, None)


@every_source
def test_a_step_that_is_always_slow(traffic, report, source):
    for _ in range(20):
        with request(model_name="m", model_version="1"):
            traffic.spend(4)
            traffic.steps(preprocess=70, predict=20)
            traffic.spend(6)
    model = report.model(getattr(traffic, source))
    assert (model["model_name"], model["model_version"], model["requests"]) == ("m", "1", 20)
    assert model["shares"] == approx(
        {"(before steps)": 0.04, "preprocess": 0.7, "predict": 0.2, "(outside steps)": 0.06}
    )
    assert model["parts"]["predict"]["count"] == 20
    assert model["parts"]["predict"]["mean_seconds"] == approx(0.02)
    assert model["parts"]["predict"]["estimated"] == (source == "scrape")
    sentence = "The bottleneck is preprocess: 70% of the time, 70.0 ms a request."
    assert model["bottleneck"]["sentence"] == sentence
    assert model["tail"] is None
    assert any("at least 100 requests" in note for note in model["notes"]) == (source != "scrape")


@logs
def test_a_step_that_is_slow_in_two_percent(traffic, report, source):
    for at in range(1, 501):
        fetch = 2 if at % 50 else 200 + at / 10
        traffic.serve(fetch=fetch, predict=traffic.random.uniform(28, 32))
    model = report.model(getattr(traffic, source))
    assert (model["bottleneck"]["name"], model["tail"]["cause"]) == ("predict", "fetch")
    (fetch,) = (part for part in model["tail"]["parts"] if part["name"] == "fetch")
    assert (fetch["median_seconds"], fetch["slowest_seconds"]) == approx((0.002, 0.24), rel=0.01)
    assert {each["request_id"] for each in model["slowest"]} == {
        f"req-{at}" for at in range(50, 501, 50)
    }
    totals = [each["total_seconds"] for each in model["slowest"]]
    assert totals == sorted(totals, reverse=True)


def test_even_traffic_has_no_tail(traffic, report):
    for _ in range(100):
        traffic.serve(predict=5)
    model = report.model(traffic.json)
    assert (model["tail"]["cause"], model["notes"]) == (None, [])


@every_source
def test_a_queue(traffic, report, source):
    with request(model_name="m"):
        traffic.spend(5)
        wait(traffic, 75)
        traffic.steps(predict=20)
    model = report.model(getattr(traffic, source))
    assert model["bottleneck"]["kind"] == "queue"
    assert model["shares"] == approx({"(before steps)": 0.05, "(queue)": 0.75, "predict": 0.2})


@every_source
def test_a_queue_inside_a_step_is_taken_out_of_it(traffic, report, source):
    with request(model_name="m"):
        traffic.steps(preprocess=5)
        with step("predict"):
            wait(traffic, 70)
            traffic.spend(20)
        traffic.spend(5)
    model = report.model(getattr(traffic, source))
    assert model["shares"] == approx(
        {"preprocess": 0.05, "(queue)": 0.7, "predict": 0.2, "(outside steps)": 0.05}
    )
    assert model["parts"]["predict"]["mean_seconds"] == approx(0.09)


@with_nesting
def test_a_queue_that_either_step_could_hold_is_left_in_them(traffic, report, source):
    with request(model_name="m"):
        traffic.steps(preprocess=50)
        with step("predict"):
            wait(traffic, 10)
            traffic.spend(40)
    model = report.model(getattr(traffic, source))
    assert model["shares"] == approx({"preprocess": 0.5, "predict": 0.5})
    assert "does not tell which" in model["notes"][0]


@with_nesting
def test_nested_steps_count_once(traffic, report, source):
    with request(model_name="m"), step("handle"):
        traffic.spend(10)
        with step("predict"):
            traffic.steps(embed=60, predict=30)
    model = report.model(getattr(traffic, source))
    assert model["shares"] == approx({"handle": 0.1, "embed": 0.6, "predict": 0.3})
    per_request_or_run = 0.09 if source == "json" else 0.06
    assert model["parts"]["predict"]["mean_seconds"] == approx(per_request_or_run)


@with_nesting
def test_parallel_steps_split_the_time_that_they_share(traffic, report, source):
    with request(model_name="m"), step("gather"):
        end_short, end_long = opened("short"), opened("long")
        traffic.spend(40)
        end_short()
        traffic.spend(50)
        end_long()
        traffic.spend(10)
    assert report.model(getattr(traffic, source))["shares"] == approx(
        {"short": 0.2, "long": 0.7, "gather": 0.1}
    )


def test_shares_add_up_whatever_the_shape(traffic, report):
    def work(depth):
        ends = []
        for _ in range(traffic.random.randrange(4)):
            name = traffic.random.choice("abcd")
            if traffic.random.random() < 0.3:
                ends.append(opened(name))
            elif depth:
                with step(name):
                    work(depth - 1)
            traffic.spend(traffic.random.uniform(0, 5))
        for end in ends:
            end()

    for _ in range(200):
        with request(model_name="m"):
            work(3)
    model = report.model(traffic.json)
    assert sum(model["shares"].values()) == approx(1)
    assert report.model(traffic.scrape)["shares"] == approx(model["shares"], abs=1e-6)
    for name in "abcd":
        part = model["parts"][name]
        own = part["share"] * model["total"]["mean_seconds"] * 200
        assert 0 < own < part["mean_seconds"] * part["count"]


@pytest.mark.parametrize("source", ["latency", "scrape"])
def test_a_source_without_nesting_invents_no_shares(traffic, report, save, source):
    with request(model_name="m"), step("handle"):
        traffic.spend(10)
        traffic.steps(predict=90)
    model = report.model(save(without_self_times(getattr(traffic, source))))
    assert model["shares"] == {}
    assert "(outside steps)" not in model["parts"]
    assert "more than the total" in model["notes"][0]
    assert model["bottleneck"]["sentence"].startswith("The longest part is handle: 100 ms")


@with_nesting
def test_steps_past_those_that_a_line_lists(traffic, report, source):
    with request(model_name="m"), step("generate"):
        traffic.spend(100)
        for _ in range(300):
            traffic.steps(token=1)
    assert report.model(getattr(traffic, source))["shares"] == approx(
        {"generate": 0.25, "token": 0.75}
    )


def serve_batch(traffic, size, around=None):
    members = []
    for _ in range(size):
        context, blocks = (
            copy_context(),
            [request(model_name="m"), *([step(around)] if around else [])],
        )
        for block in blocks:
            context.run(block.__enter__)
        members.append((context, blocks, context.run(enqueue)))
    traffic.spend(20)
    with batch(ticket for *_, ticket in members):
        traffic.steps(predict=80)
    for context, blocks, _ in members:
        for block in reversed(blocks):
            context.run(block.__exit__, None, None, None)


@every_source
def test_a_batch_step_counts_for_each_request(traffic, report, source):
    serve_batch(traffic, 4)
    serve_batch(traffic, 2)
    model = report.model(getattr(traffic, source))
    assert model["shares"] == approx({"(queue)": 0.2, "predict": 0.8})
    assert not any("estimates" in note for note in model["notes"])


def test_an_old_scrape_estimates_the_share_of_a_batch(traffic, report, save):
    serve_batch(traffic, 4)
    model = report.model(save(without_self_times(traffic.scrape)))
    assert model["shares"] == approx({"(queue)": 0.2, "predict": 0.8})
    assert "estimates" in model["notes"][0]


@with_nesting
def test_batched_and_unbatched_requests_and_steps_outside_any(traffic, report, source):
    traffic.steps(predict=5000)
    serve_batch(traffic, 4)
    with request(model_name="m"):
        traffic.steps(predict=180)
        with step("embed", model_name="other"):
            traffic.spend(120)
        traffic.spend(300)
    with request(model_name="m"):
        pass
    with step("predict", model_name="m"):
        traffic.spend(5000)
    (model,) = (m for m in report.json(getattr(traffic, source))["models"] if m["requests"])
    assert {part["name"]: part["share"] for part in model["parts"] if part["share"]} == approx(
        {"(queue)": 0.08, "predict": 0.5, "embed": 0.12, "(outside steps)": 0.3}
    )


def test_plain_requests_add_no_series_for_shares(traffic):
    traffic.serve(preprocess=1.1, predict=2.3, postprocess=0.7)
    assert not re.search(r"step_(shared|excluded)_seconds_total{", traffic.scrape.read_text())


@with_nesting
def test_a_step_that_only_waits_for_a_batch_gets_none_of_its_time(traffic, report, source):
    serve_batch(traffic, 3, around="submit")
    shares = report.model(getattr(traffic, source))["shares"]
    assert shares.pop("submit", 0) == approx(0)
    assert shares == approx({"(queue)": 0.2, "predict": 0.8})


@every_source
def test_models_versions_and_errors(traffic, report, source):
    for name, version, fails in [("a", 1, False), ("a", 1, True), ("a", 2, False), ("b", 1, True)]:
        with request(model_name=name, model_version=version):
            traffic.steps(predict=1)
            if fails:
                mark_failed()
    assert [
        (each["model_name"], each["model_version"], each["requests"], each["errors"])
        for each in report.json(getattr(traffic, source))["models"]
    ] == [("a", "1", 2, 1), ("a", "2", 1, 0), ("b", "1", 1, 1)]


def test_percentiles_are_within_one_percent(traffic, report):
    times = sorted(traffic.random.lognormvariate(2, 2) for _ in range(2000))
    for ms in times:
        traffic.serve(predict=ms)
    predict = report.model(traffic.latency)["parts"]["predict"]
    for rank in (50, 95, 99):
        true = times[math.ceil(len(times) * rank / 100) - 1] / 1000
        assert predict[f"p{rank}_seconds"] == approx(true, rel=0.01)


def test_a_scrape_interpolates_and_stops_at_its_last_bound(traffic, report):
    traffic.start(buckets=[0.01, 0.02])
    for ms in [5] * 4 + [15] * 4 + [500] * 2:
        traffic.serve(predict=ms)
    predict = report.model(traffic.scrape)["parts"]["predict"]
    assert (predict["p50_seconds"], predict["p95_seconds"]) == (approx(0.0125), None)
    assert "~12.5" in report.text(traffic.scrape)


@with_nesting
def test_tokens_and_batches(traffic, report, source):
    serve_batch(traffic, 4)
    serve_batch(traffic, 1)
    for first_ms in (500, 700):
        with request(model_name="m"):
            for ms in [first_ms] + [20] * 10:
                traffic.spend(ms)
                report_tokens()
    model = report.model(getattr(traffic, source))
    assert (model["first_token"]["count"], model["first_chunk"]) == (2, None)
    assert model["first_token"]["mean_seconds"] == approx(0.6)
    assert (model["tokens"], model["tokens_per_second"]) == approx((22, 50))
    assert model["mean_batch_size"] == approx(2.5)
    text = report.text(getattr(traffic, source))
    assert re.search(r"first token +2 +600", text)
    assert (
        "A stream gives 50 tokens a second, of 22 tokens in all. The mean batch size is 2.5" in text
    )
