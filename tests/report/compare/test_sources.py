"""Which sources can be compared, and what is paired with what."""

import gzip
import itertools
import random

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import FORWARD, cause, line, log

FORMATS = ("json", "latency", "scrape")


def about(ms, count=100):
    chance = random.Random(ms)
    return [ms * chance.uniform(0.9, 1.1) for _ in range(count)]


def test_any_two_of_our_formats(run, compare):
    before, after = run(fetch=10, predict=20), run(fetch=10, predict=50)
    for first, second in itertools.product(FORMATS, repeat=2):
        model = compare.model(before[first], after[second])
        verdict, mean = model["verdict"], model["total"]["mean"]
        assert (verdict["result"], verdict["part"]["name"]) == ("slower", "predict"), (
            first,
            second,
        )
        assert (mean["before_seconds"], mean["after_seconds"]) == approx((0.03, 0.06), rel=0.02)
        assert mean["interval_seconds"][0] < 0.03 < mean["interval_seconds"][1]
        assert model["parts"]["fetch"]["per_request"]["result"] == "no_clear_change"
        assert compare.model(after[second], before[first])["verdict"]["result"] == "faster"


def test_like_with_like_is_no_clear_change(run, compare):
    before, after = run(predict=20), run(predict=20)
    for first, second in itertools.product(FORMATS, repeat=2):
        model = compare.model(before[first], after[second])
        verdict = model["verdict"]
        assert (verdict["result"], verdict["part"]) == ("no_clear_change", None), (first, second)
        assert not any("swing" in note for note in model["notes"])


def kserve_log(ms):
    return "".join(
        f"kserve.trace requestId: {at}, preprocess_ms: 0, explain_ms: 0, predict_ms: {each}, "
        "postprocess_ms: 0\n"
        for at, each in enumerate(about(ms))
    )


def kserve_scrape(ms):
    name, labels, times = "request_predict_seconds", 'model_name="m"', about(ms)
    buckets = "".join(
        f'{name}_bucket{{le="{le}",{labels}}} {sum(each / 1000 <= le for each in times)}\n'
        for le in (0.01, 0.025, 0.05, 0.075, 0.1, float("inf"))
    )
    return f"{buckets}{name}_count{{{labels}}} 100\n{name}_sum{{{labels}}} {sum(times) / 1000}\n"


def torchserve_log(ms):
    where = "|#model_name:m,model_version:default|#hostname:h,timestamp:1\n"
    return "".join(
        f"ts_inference_requests_total.Count:1.0{where}"
        f"ts_inference_latency_microseconds.Microseconds:{each * 1000}{where}"
        f"ts_queue_latency_microseconds.Microseconds:100{where}"
        for each in about(ms)
    )


def torchserve_handler_log(ms):
    return "".join(
        f"PredictionTime.ms:{each}|#ModelName:m,Level:Model|#hostname:h,requestID:{at},timestamp:1\n"
        for at, each in enumerate(about(ms))
    )


def torchserve_scrape(ms):
    labels = f'{{model_name="m",model_version="default",hostname="h{ms}",}}'
    return (
        f"ts_inference_requests_total{labels} 100.0\n"
        f"ts_inference_latency_microseconds{labels} {sum(about(ms)) * 1000}\n"
        f"ts_queue_latency_microseconds{labels} 10000.0\n"
    )


@pytest.mark.parametrize(
    "write", [kserve_log, kserve_scrape, torchserve_log, torchserve_handler_log, torchserve_scrape]
)
def test_other_servers_formats(compare, save, run, write):
    before, after = save(write(20), "before"), save(write(60), "after")
    model = compare.model(before, after)
    assert model["verdict"]["result"] == "slower"
    assert model["total"]["mean"]["change_seconds"] == approx(0.04, rel=0.03)
    assert compare.model(before, before)["verdict"]["result"] == "no_clear_change"
    moved = compare.model(after, run(predict=20)["json"])
    assert moved["verdict"]["result"] == "faster"
    assert moved["total"]["mean"]["change_seconds"] == approx(-0.04, rel=0.03)


def test_any_two_recorded_sources_give_an_answer(compare, recorded):
    for before, after in itertools.product(sorted(recorded.iterdir()), repeat=2):
        status, out, err = compare.run(before, after)
        assert (status == 0 and "before:" in out) or "nothing to compare" in err


def test_a_directory_gzip_and_standard_input(run, compare, save, tmp_path, monkeypatch):
    before, after = run(predict=20)["json"], run(predict=30)["json"]
    expected = compare.json(before, after)
    (tmp_path / "logs").mkdir()
    save(gzip.compress(before.read_bytes()), "logs/app.log.1.gz")
    with after.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert compare.json(tmp_path / "logs", "-") == expected
    assert "only one of the two" in compare.error("-", "-")


@pytest.mark.parametrize("source", FORMATS)
def test_a_canary_within_one_source(traffic, serve, compare, source):
    for _ in range(30):
        serve(3, version="9", predict=20)
        serve(1, version="10", predict=40)
        serve(1, model="other", predict=5)
    path = getattr(traffic, source)
    model = compare.model(path)
    sides = [
        (model[side]["model_version"], model[side]["requests"]) for side in ("before", "after")
    ]
    assert (sides, model["verdict"]["result"]) == ([("9", 90), ("10", 30)], "slower")
    assert compare.model(path, "--versions", "10", "9")["verdict"]["result"] == "faster"
    assert "no version 11. Its versions: 1, 9, 10." in compare.error(path, "--versions", 9, 11)


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        (["1"], "no model with two versions"),
        (["1", "2", "3"], "Choose with --versions"),
        (["stable", "canary"], "Choose with --versions"),
        (["1.0", "1.0rc1"], "Choose with --versions"),
    ],
)
def test_the_order_of_versions_is_not_guessed(traffic, serve, compare, versions, message):
    for version in versions:
        serve(1, version=version, predict=1)
    assert message in compare.error(traffic.json)


def test_models_are_paired_by_name_and_the_rest_are_listed(compare, save):
    def models(**times):
        return log(*(line(ms=ms, model=name) for name, ms in times.items() for _ in range(20)))

    before = save(models(a=10, b=50, gone=1), "before")
    found = compare.json(before, save(models(b=50, a=20, new=1)))
    results = {each["after"]["model_name"]: each["verdict"]["result"] for each in found["models"]}
    assert results == {"a": "slower", "b": "no_clear_change"}
    assert [("gone" in each, "new" in each) for each in found["warnings"]] == [(1, 0), (0, 1)]
    assert "nothing to compare" in compare.error(before, save(models(x=1, y=1)))


def test_a_source_with_nothing_in_it_is_named(run, compare, save):
    before = run(10, predict=1)["json"]
    assert "blank: empty" in compare.error(before, save("", "blank"))
    assert "no known format" in compare.error(save("hello\n"), before)
    assert "missing" in compare.error(before, before.with_name("missing"))


def test_the_cause_and_its_code_explain_a_change(compare, save):
    def requests(*more):
        return log(*(line(cause("running", ms), *more, at=at) for at, ms in enumerate(about(20))))

    after = requests(cause("blocked", 15, **FORWARD))
    model = compare.model(save(requests(), "before"), save(after))
    verdict = model["verdict"]
    assert (verdict["cause"], verdict["function"], verdict["line"]) == ("blocked", "forward", 41)
    changes = {each["cause"]: each["per_request"]["change_seconds"] for each in model["causes"]}
    assert changes == approx({"blocked": 0.015, "running": 0}, abs=1e-6)


def test_a_change_in_the_tail_alone(compare, save):
    def requests(stall):
        fetches = [2 if at % 12 else stall for at in range(600)]
        steps = ({"fetch": a, "predict": b} for a, b in zip(fetches, about(99, 600), strict=True))
        return log(*(line(ms=sum(each.values()), steps=each) for each in steps))

    model = compare.model(save(requests(2), "before"), save(requests(30)))
    assert [model["total"][each]["result"] for each in ("p50", "p95")] == [
        "no_clear_change",
        "slower",
    ]
    assert model["verdict"]["part"]["name"] == "fetch"


def test_requests_that_fail_fast_are_not_simply_faster(compare, save):
    before = save(log(*[line(ms=50)] * 50), "before")
    after = save(log(*[line(ms=50), line(ms=1, outcome="error")] * 25))
    assert "failed went from 0% to 50%" in compare.model(before, after)["verdict"]["sentence"]


def test_too_few_requests(run, compare):
    verdict = compare.model(run(9, predict=1)["json"], run(predict=99)["json"])["verdict"]
    assert verdict["result"] == "cannot_tell"
