"""KServe's timing lines, which give each request's whole time and status."""

import pytest
from pytest import approx  # noqa: PT013

ENDPOINT = "kserve.protocol.rest.v1_endpoints.predict"


def logged(message, process, minute):
    return f"2026-01-05 09:{minute:02}:30.042 {process} kserve.trace {message}\n"


def steps(request_id, seconds, process=1, minute=0):
    fields = f"preprocess_ms: 0, explain_ms: 0, predict_ms: {seconds * 1000.0}, postprocess_ms: 0"
    return logged(f"requestId: {request_id}, {fields}", process, minute)


def timing(seconds, status=200, name=ENDPOINT, process=1, minute=0, form="{}: {} {}"):
    return "".join(
        logged(form.format(f"kserve.io.{name}", value, tags), process, minute)
        for value, clock in ((seconds, "wall"), (0.9 * seconds, "cpu"))
        for tags in [[f"http_status:{status}", "http_method:POST", f"time:{clock}"]]
    )


def totals(model):
    return {each["request_id"]: each["total_seconds"] for each in model["slowest"]}


@pytest.mark.parametrize("name", [ENDPOINT, "v1.models.m:explain", "v2.models.m.infer"])
@pytest.mark.parametrize(
    ("form", "errors"), [("{} {}, {}", 0), ("{}: {}", None), ("{}: {} {}", 0)], ids=str
)
def test_the_total_is_the_wall_time(report, save, name, form, errors):
    model = report.model(save(steps("a", 1) + timing(8.0, name=name, form=form)))
    assert (model["requests"], model["errors"], model["total"]["name"]) == (1, errors, "total")
    assert model["total"]["mean_seconds"] == 8
    assert model["shares"] == approx({"predict": 1 / 8, "(outside steps)": 7 / 8})


def test_requests_that_end_together_keep_their_own_times(report, save):
    lines = [steps("a", 2), steps("b", 1), steps("c", 2.05, process=2), timing(9.0, name="metrics")]
    lines += [timing(2.1), timing(1.1), timing(5.0, process=2)]
    assert totals(report.model(save("".join(lines)))) == {"a": 2.1, "b": 1.1, "c": 5}


@pytest.mark.parametrize("form", ["{}: {}", "{}: {} {}"])
def test_a_grpc_request_has_only_its_steps(report, save, form):
    model = report.model(save(steps("grpc", 0.5) + steps("http", 1) + timing(2.0, form=form)))
    assert totals(model) == {"http": 2, "grpc": 0.5}
    assert "only the steps' time for 1 request with" in " ".join(model["notes"])


def test_failed_requests_are_counted_but_not_timed(report, save):
    failures = timing(60.0, 500) + timing(0.1, 404) + timing(0.1, 404, name="v1.nothing")
    model = report.model(save(steps("a", 1) + timing(2.0) + failures))
    assert (model["requests"], model["errors"], model["total"]["mean_seconds"]) == (3, 1, 2)


def test_a_period_takes_requests_by_their_arrival(report, save):
    lines = [timing(1.0, 500), steps("early", 1, minute=1), timing(40.0, minute=1)]
    lines += [steps("late", 1, minute=2), timing(40.0, minute=2)]
    model = report.model(save("".join(lines)), "--since", "2026-01-05 09:01")
    assert (model["requests"], model["errors"], totals(model)) == (1, 0, {"late": 40})


def test_without_timing_lines_only_steps_are_timed(report, save):
    model = report.model(save("".join(steps(n, 1) for n in range(20))))
    assert (model["requests"], model["errors"], model["total"]["name"]) == (20, None, "all steps")
