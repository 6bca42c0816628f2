"""Large inputs: what a server can produce is accepted, and memory is bounded beyond that."""

import json

import pytest
from pytest import approx  # noqa: PT013

from stepwatch import request, step
from stepwatch._report.model.request import MAX_NAME_LENGTH
from stepwatch._report.read import log_lines
from stepwatch._report.read.reader import LineReader
from support import kept_by

pytestmark = pytest.mark.large


def latency_line(model, *steps):
    return (
        "requestId: id, preprocess_ms: 1.0, explain_ms: 0, predict_ms: 9.0, postprocess_ms: 0, "
        + "".join(f"{step}_ms: 0.001, " for step in steps)
        + "total_ms: 20.0, before_steps_ms: 0, queue_ms: 0, "
        + f"model_name: {model}, model_version: 1, outcome: ok\n"
    )


def test_names_past_the_limits_are_counted_together_and_totals_stay(report, save):
    lines = [latency_line(f"m{number}") for number in range(300)]
    models = report.json(save("".join(lines)))["models"]
    assert (len(models), sum(each["requests"] for each in models)) == (251, 300)
    model = report.model(save("".join(latency_line("m", f"s{number}") for number in range(300))))
    assert sum(part["kind"] == "step" for part in model["parts"].values()) == 201
    assert sum(model["shares"].values()) == approx(1)


def test_a_log_of_80_models_with_50_steps_keeps_every_name(report, save):
    steps = [f"s{number}" for number in range(48)]
    lines = [latency_line(f"m{number:02}", *steps) for number in range(80)]
    slow = lines[-1].replace("s7_ms: 0.001", "s7_ms: 50").replace("total_ms: 20", "total_ms: 70")
    *_, last = report.json(save("".join(lines) + lines[-1] * 489 + slow * 10))["models"]
    assert sum(part["kind"] == "step" for part in last["parts"]) == 50
    (predict,) = (part for part in last["parts"] if part["name"] == "predict")
    assert (predict["p50_seconds"], predict["estimated"]) == (approx(0.009), False)
    assert (predict["share"], last["tail"]["cause"]) == (approx(9 / 21), "s7")


def test_a_scrape_of_200_models_with_50_steps_and_48_buckets(report, save):
    name = "stepwatch_step_duration_seconds"
    template = "".join(f'{name}_bucket{{@,le="{bound}"}} {bound}\n' for bound in range(1, 49))
    template += f"{name}_count{{@}} 48\n{name}_sum{{@}} 1152\n"
    labels = (f'model_name="m{model}",step="s{step}"' for model in range(200) for step in range(50))
    models = report.json(save("".join(template.replace("@", each) for each in labels)))["models"]
    assert [len(model["parts"]) for model in models] == [50] * 200
    assert {part["p50_seconds"] for model in models for part in model["parts"]} == {24}


def test_a_line_with_more_steps_than_a_server_writes_is_unreadable(traffic, report, save):
    traffic.serve(predict=10)
    good = traffic.json.read_text()
    names = [f"s{number}" for number in range(1001)]
    wide = json.loads(good) | {"unlisted_seconds": dict.fromkeys(names, 0)}
    result = report.json(save(good + latency_line("m", *names) + json.dumps(wide)))
    assert (result["models"][0]["requests"], result["lines"]["unreadable"]) == (1, 2)
    assert result["warnings"][0].endswith("it has over 1,000 steps.")


def test_slow_requests_past_the_memory_budget_keep_their_largest_parts(report, save):
    steps = [f"s{number}" for number in range(900)]
    path = save("".join(latency_line(f"m{number // 10:02}", *steps) for number in range(130)))
    first, *_, last = report.json(path)["models"]
    assert len(first["slowest"][0]["parts"]) == 903
    kept = [part["name"] for part in last["slowest"][0]["parts"]]
    assert (len(kept), "predict" in kept, last["requests"]) == (5, True, 10)
    assert any("only their largest parts" in note for note in last["notes"])


@pytest.mark.parametrize("source", ["json", "latency", "torchserve"])
def test_long_names_and_ids_are_not_kept_whole(traffic, source):
    with request(id="LONG", model_name="LONG"), step("LONG"):
        traffic.spend(10)
    if source == "torchserve":
        line = "".join(
            f"{metric}.ms:1.0|#ModelName:LONG|#hostname:h,requestID:LONG,timestamp:1\n"
            for metric in ("LONG", "PredictionTime")
        )
    else:
        line = getattr(traffic, source).read_text()
    reader = LineReader()
    text = "".join(line.replace("LONG", str(n).ljust(100_000, "x")) for n in range(40))
    reader.read("log", text.splitlines(keepends=True))
    models = reader.traffic()
    assert len(models) == 40
    kept = kept_by(reader, models, vars(log_lines))  # The module has caches.
    assert max(each.count("x") for each in kept if isinstance(each, str)) <= MAX_NAME_LENGTH
