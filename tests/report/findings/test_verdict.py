"""The verdict from JSON lines with diagnosis on."""

import io
import json
from uuid import UUID

import pytest
from pytest import approx  # noqa: PT013
from rich.console import Console

from report.diagnosed import FORWARD, cause, line, log, unsampled
from stepwatch._report.findings import examine
from stepwatch._report.read.reader import LineReader
from stepwatch._report.views import terminal
from stepwatch._report.views.report import report_document

BLOCKED = line(
    cause("server_queue", 60, root="event_loop", **FORWARD),
    cause("event_loop", 20, during="fetch", **FORWARD),
    cause("blocked", 20, during="predict", **FORWARD),
    steps={"fetch": 20.5, "predict": 19.5},
    held=20,
)


@pytest.fixture
def model(report, save):
    return lambda *lines: report.model(save(log(*lines)))


def test_a_wait_at_the_server_counts_for_the_code_that_held_the_loop(model, report, save):
    found = model(*[BLOCKED] * 10)
    sentence = (
        "About 80% of the time is spent waiting for the event loop. `predict` blocks it, in "
        "`forward` (model.py:41), for about 20.0 ms a request on average. A thread helps if that "
        "code waits or releases the GIL. Pure Python needs more workers."
    )
    verdict = {"cause": "event_loop", "share": approx(0.8), "sentence": sentence, "alarm": True}
    assert found["verdict"] == verdict | FORWARD | {"resource": None, "activity": None}
    assert [(each["cause"], each["share"], each["estimated"]) for each in found["causes"]] == [
        ("event_loop", approx(0.8), True),
        ("blocked", approx(0.2), True),
    ]
    assert (found["total"]["mean_seconds"], found["total"]["p50_seconds"]) == approx((0.1, 0.1))
    assert found["shares"] == approx({"(server queue)": 0.6, "fetch": 0.205, "predict": 0.195})
    assert found["bottleneck"]["name"] == "predict"
    _, below_the_heading = report.text(save(log(*[BLOCKED] * 10))).split("\n", 1)
    assert " ".join(below_the_heading.split()).startswith(sentence)


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("proxy_queue", {}, "proxy's limit"),
        ("server_queue", {}, "server's limits"),
        ("thread_pool", FORWARD, "`predict` holds the threads, in `forward`"),
        ("queue", FORWARD, "Add capacity"),
        ("gc", {"generation": 2}, "generation 2. Call `gc.freeze()`"),
        ("cpu_wait", FORWARD, "CPU limit"),
        ("gil", {"route": "", "function": "spin"}, "Code outside any request holds it, in `spin`"),
        ("gil", {}, "does not tell which code"),
        ("event_loop", {"route": "/other", "function": "dump"}, "`/other` blocks it, in `dump`"),
    ],
)
def test_a_material_wait_is_named_though_own_work_is_larger(model, name, code, words):
    verdict = model(*[line(cause(name, 40, **code), cause("running", 60))] * 10)["verdict"]
    assert (verdict["cause"], verdict["share"], verdict["alarm"]) == (name, approx(0.4), True)
    assert words in verdict["sentence"]


@pytest.mark.parametrize("name", ["running", "blocked", "awaiting"])
def test_a_healthy_server_gets_no_alarm(model, name):
    verdict = model(*[line(cause(name, 90, **FORWARD), cause("event_loop", 10))] * 10)["verdict"]
    assert (verdict["cause"], verdict["function"], verdict["alarm"]) == (name, "forward", False)
    assert "Nothing else is holding requests up" in verdict["sentence"]
    assert "under load" not in verdict["sentence"]


@pytest.mark.parametrize(
    ("held", "words"), [(80, "Several functions of `/p`"), (1, "No one function")]
)
def test_many_functions_on_the_loop_are_blocking_calls_or_overload(model, held, words):
    waits = [cause("event_loop", 100, route="/p", function=name) for name in "abcd"]
    verdict = model(*[line(*waits, cause("running", held), held=held)] * 10)["verdict"]
    assert words in verdict["sentence"]


def test_a_log_of_nothing_but_a_first_stall_gets_no_confident_verdict(model):
    waited = cause("server_queue", 3000, root="event_loop", **FORWARD)
    verdict = model(*[line(waited, cause("blocked", 1200, **FORWARD), lag=1200)] * 4)["verdict"]
    assert (verdict["cause"], verdict["alarm"]) == (None, False)
    assert verdict["sentence"].endswith("Send more.")


def test_a_wait_just_short_of_an_alarm_gets_no_all_clear(model):
    lines = [line(cause("blocked", 72, **FORWARD), cause("thread_pool", 28))] * 10
    verdict = model(*lines)["verdict"]
    assert (verdict["cause"], verdict["alarm"]) == ("blocked", False)
    assert verdict["sentence"].endswith("About 28% of the time is spent waiting for a thread.")


def test_a_small_wait_that_is_the_largest_cause_is_named_once(model):
    own = [cause(name, 24, **FORWARD) for name in ("running", "blocked", "awaiting")]
    verdict = model(*[line(*own, cause("queue", 28))] * 10)["verdict"]
    assert (verdict["cause"], verdict["alarm"]) == ("queue", False)
    assert verdict["sentence"].count("28%") == 1
    assert "only" not in verdict["sentence"]


@pytest.mark.parametrize("function", ["encode", "Model.encode"])
def test_a_step_with_its_functions_name_is_named_once(report, save, function):
    code = FORWARD | {"step": "encode", "function": function}
    held = report.text(save(log(*[line(cause("event_loop", 80, **code))] * 10)))
    assert f"`{function}` (model.py:41) blocks it. A thread" in held
    assert f" /p, {function} (model.py:41)\n" in held
    own = report.text(save(log(*[line(cause("blocked", 80, **code))] * 10)))
    assert f"in `{function}` (model.py:41). To be faster" in own


def test_a_step_is_not_given_time_that_another_step_has(model):
    first = cause("awaiting", 40, **FORWARD | {"step": "prefill"})
    sentence = model(*[line(first, cause("awaiting", 60, **FORWARD))] * 10)["verdict"]["sentence"]
    assert "a timer, 60% of it in `forward` (model.py:41), in the step `predict`." in sentence


def test_a_note_that_all_sections_have_is_shown_once(report, save):
    text = report.text(save(log(*(line(ms=5, model=name) for name in "abc"))))
    assert text.count("The tail is not shown") == 1


def test_whole_numbers_may_have_a_point(model):
    rewritten = json.loads(json.dumps(BLOCKED), parse_int=float)
    assert model(*[rewritten] * 10) == model(*[BLOCKED] * 10)


@pytest.mark.parametrize(
    ("text", "why"),
    [(log(BLOCKED | {"total_seconds": "0.1"}), "the wrong type"), (log(BLOCKED)[:99], "cut short")],
)
def test_a_log_with_no_readable_line_says_why(report, save, text, why):
    assert "no request could be read" in (message := report.error(save(text)))
    assert why in message


def test_an_id_stays_on_one_line_in_a_terminal_of_80_columns():
    reader, request_id = LineReader(), str(UUID(int=1))
    reader.read("log", [log(BLOCKED | {"request_id": request_id})])
    console = Console(width=80, file=io.StringIO())
    console.print(terminal.draw(report_document(list(map(examine, reader.traffic())))))
    assert request_id in console.file.getvalue()


def test_quick_requests_get_no_alarm(model):
    for lines in ([line(cause("event_loop", 2), cause("running", 1))] * 50, [unsampled(1)] * 50):
        verdict = model(*lines)["verdict"]
        assert not verdict["alarm"]
        assert ("Nothing is holding requests up" in verdict["sentence"]) == bool(lines[0]["causes"])


def test_a_lone_client_is_told_that_it_holds_the_loop(model):
    verdict = model(*[line(cause("blocked", 30, **FORWARD), held=30)] * 10)["verdict"]
    assert (verdict["cause"], verdict["alarm"]) == ("blocked", False)
    assert "about 30.0 ms, which will stall the others under load" in verdict["sentence"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([BLOCKED], "from 1 request"),
        ([unsampled(8)] * 20 + [line(cause("gc", 8))], "too few requests were sampled"),
        ([line(cause("unknown", 60), cause("gc", 40))] * 20, "no known cause"),
    ],
)
def test_thin_data_gives_no_verdict(model, lines, words):
    verdict = model(*lines)["verdict"]
    assert (verdict["cause"], verdict["share"], verdict["alarm"]) == (None, None, False)
    assert "cannot tell" in verdict["sentence"]
    assert words in verdict["sentence"]


def test_a_short_sampled_request_stands_for_the_unsampled(model):
    short = [line(cause("running", 1), weight=10)] + [unsampled(1)] * 9
    causes = model(*short * 30, *[line(cause("awaiting", 50))] * 2)["causes"]
    assert {each["cause"]: each["share"] for each in causes} == approx(
        {"running": 0.75, "awaiting": 0.25}
    )


def test_lines_add_up_by_function(model):
    lines = [FORWARD | {"line": 40}, FORWARD, {"function": "other"}]
    entries = [cause("gil", ms, **code) for ms, code in zip((25, 35, 40), lines, strict=True)]
    verdict = model(*[line(*entries)] * 10)["verdict"]
    assert (verdict["function"], verdict["line"]) == ("forward", 41)


def test_a_loop_that_is_busy_with_everything_blames_no_one_function(model):
    entries = [cause("event_loop", 10, route="/p", function=f"f{n}") for n in range(8)]
    assert "No one function" in model(*[line(*entries)] * 10)["verdict"]["sentence"]


def test_waits_that_are_measured_more_often_while_long_do_not_inflate_the_mean(model):
    def served(wait_ms, worker):
        waits = [cause("server_queue", wait_ms)] if wait_ms else []
        seconds = wait_ms and wait_ms / 1000
        return line(*waits, cause("running", 10), server_queue_seconds=seconds, worker=worker)

    # The calm worker measures one wait in ten, and the held one all of them.
    found = model(served(0, 1), *[served(100, 2), served(None, 1)] * 9, served(100, 2))
    assert found["total"]["mean_seconds"] == approx(0.06)
    assert found["parts"]["(server queue)"]["mean_seconds"] == approx(0.05)
    assert sum(each["mean_seconds"] for each in found["causes"]) == approx(0.06)


def test_measured_waits_stand_for_the_others(model):
    unmeasured = BLOCKED | {"server_queue_seconds": None, "causes": BLOCKED["causes"][1:]}
    found = model(*[BLOCKED, *[unmeasured] * 9] * 2)
    assert (found["total"]["mean_seconds"], found["total"]["p50_seconds"]) == approx((0.1, 0.1))
    assert found["verdict"]["share"] == approx(0.8)
    assert any("measured for 2 of 20" in note for note in found["notes"])
    notes = " ".join(model(*[unmeasured] * 5)["notes"])
    assert "calls the app is unknown" in notes
    assert "proxy" not in notes


def test_an_unmeasured_wait_inside_a_proxys_counts_once(model):
    measured = line(cause("proxy_queue", 30), cause("server_queue", 20), cause("running", 50))
    unmeasured = line(cause("proxy_queue", 50), cause("running", 50), server_queue_seconds=None)
    found = model(*[measured, unmeasured] * 5)
    assert (found["total"]["mean_seconds"], found["total"]["p99_seconds"]) == approx((0.1, 0.1))
    assert found["shares"]["(proxy queue)"] == approx(0.3)


def test_the_tail_has_its_own_verdict(model):
    work = cause("running", 100, **FORWARD)
    slow = line(work, cause("event_loop", 80, route="", function="refresh"))
    found = model(*[line(work)] * 490, *[slow] * 10)
    assert (found["verdict"]["cause"], found["verdict"]["alarm"]) == ("running", False)
    verdict = found["tail"]["verdict"]
    assert (verdict["cause"], verdict["function"]) == ("event_loop", "refresh")
    assert (verdict["share"], verdict["alarm"]) == (approx(1), True)
    assert model(*[line(work)] * 200)["tail"]["verdict"]["cause"] is None


@pytest.mark.parametrize(("count", "blamed"), [(499, None), (500, "gc")])
def test_a_tail_of_under_five_requests_gets_no_verdict(model, count, blamed):
    work = cause("running", 100, **FORWARD)
    found = model(*[line(work)] * (count - 5), *[line(work, cause("gc", 300))] * 5)
    tail = found["tail"]
    assert (tail["verdict"]["cause"], tail["verdict"]["alarm"]) == (blamed, bool(blamed))
    assert (bool(tail["cause"]), bool(tail["causes"])) == (bool(blamed), bool(blamed))
    assert ("too few to tell why" in tail["sentence"]) != bool(blamed)
    assert tail["slowest_seconds"] == approx(0.4)
    assert "Nothing else is holding most requests up" in found["verdict"]["sentence"]


@pytest.mark.parametrize(
    ("others", "keys", "ending"),
    [
        ({"unknown": 10}, {}, "Nothing else is holding requests up."),
        ({"unknown": 30}, {}, "30% of the time is spent on something that the samples missed."),
        ({"gil": 12, "gc": 10, "cpu_wait": 10}, {}, "waiting for the interpreter lock."),
        ({}, {"server_queue_seconds": None}, "make that code do less."),
    ],
)
def test_an_all_clear_is_given_only_when_it_is_known(model, others, keys, ending):
    causes = {"running": 100 - sum(others.values()), **others}
    lines = [line(*(cause(name, ms) for name, ms in causes.items()), **keys)] * 10
    assert model(*lines)["verdict"]["sentence"].endswith(ending)


@pytest.mark.parametrize("name", ["running", "event_loop"])
def test_a_diagnosed_app_with_no_steps_hears_of_no_bottleneck_or_proxy(report, save, name):
    text = report.text(save(log(*[line(cause(name, 50, function="f"))] * 10)))
    assert "bottleneck" not in text
    assert "proxy" not in text


def test_a_model_that_loads_in_the_first_request_raises_no_alarm(model):
    loading = line(cause("running", 5000), lag=5000, held=5000)
    waiting = line(cause("server_queue", 4900, root="event_loop"), cause("awaiting", 20), at=5)
    later = [line(cause("awaiting", 20), at=6 + n) for n in range(500)]
    found = model(loading, *[waiting] * 7, *later)
    assert (found["verdict"]["cause"], found["verdict"]["alarm"]) == ("awaiting", False)
    assert not found["tail"]["verdict"]["alarm"]
    assert found["tail"]["verdict"]["sentence"].startswith("After start-up, the slowest 1%")
    assert "leaves out 8 requests" in found["notes"][0]
    stalled_later = waiting | {"time": later[-1]["time"]}
    assert model(*later, *[stalled_later] * 35)["verdict"]["alarm"]


def waited(ms, at, **keys):
    """Return a line whose request was let in at `at`, after a wait for the loop."""
    wait = cause("server_queue", ms, root="event_loop", **FORWARD)
    return line(wait, cause("blocked", 20, **FORWARD), at=at, **keys)


def test_early_requests_that_queue_behind_served_ones_are_no_warm_up(model):
    served = [waited(500, at=0.5 + n / 50) for n in range(500)]
    starved = [waited(9000, at=9)] * 28  # They arrived with the first.
    found = model(*served, *starved)
    assert not any("leaves out" in note for note in found["notes"])
    assert found["tail"]["verdict"]["sentence"].startswith("The slowest 1% of requests take 9.02 s")


@pytest.mark.parametrize("options", [["--since", "2001-09-09T01:48Z"], ["--by", "status"], []])
def test_an_incident_that_opens_a_period_a_group_or_a_file_is_no_warm_up(report, save, options):
    calm = save(log(*(waited(1, at=n, status=200) for n in range(10))), "app.log.1")
    incident = save(log(*[waited(3000, at=200, status=504)] * 10), "app.log")
    found = report.json(incident, calm, *options)["models"][-1]
    assert (found["verdict"]["cause"], found["verdict"]["alarm"]) == ("event_loop", True)
    assert not any("leaves out" in note for note in found["notes"])


def test_routes_with_no_model_are_listed_if_they_matter(report, save):
    def listed(**routes):
        lines = [
            line(cause("awaiting", ms), model="m" * (name == "m"), route=f"/{name}")
            for name, ms in routes.items()
        ]
        models = report.json(save(log(*lines * 10)))["models"]
        return [(each["model_name"], each["route"]) for each in models]

    assert listed(m=100, search=20, docs=5, health=9) == [("m", None), (None, "/search")]
    assert listed(m=1, status=1) == [("m", None)]
    assert listed(search=1, healthz=1) == [(None, "/search")]


def test_a_waterfall_starts_with_the_waits(report, save):
    path = save(log(BLOCKED))
    (found,) = report.json(path, "--request", "id")["requests"]
    assert found["total_seconds"] == approx(0.1)
    starts = {part["name"]: part["start_seconds"] for part in found["parts"]}
    assert starts == approx({"(server queue)": 0, "fetch": 0.06, "predict": 0.0805})
    assert [each["root"] for each in found["causes"]] == ["event_loop", "event_loop", "blocked"]
    rows = [row.split() for row in report.text(path, "--request", "id").splitlines()]
    assert "event_loop ~20.0 fetch /p, predict, forward (model.py:41)".split() in rows


@pytest.mark.parametrize(
    "damage",
    [
        *({key: "1"} for key in BLOCKED if key.endswith("_seconds") and key[0] in "lps"),
        {"server_queue_seconds": -1},
        {"sample_weight": float("nan")},
        {"worker": []},
        {"inference": None},
        {"route": 1},
        {"time": "noon"},
        {"causes": {}},
        {"causes": [1]},
        {"causes": [cause("gc", 1)] * 201},
        *(
            {"causes": [cause("gc", 1) | {key: [1]}]}
            for key in (*FORWARD, "cause", "root", "stack")
        ),
        {"causes": [{"cause": "gc", "seconds": None}]},
        {"causes": [cause("gc", 1, stack=[["f", None, 1]])]},
    ],
    ids=lambda damage: str(damage)[-30:],
)
def test_a_damaged_key_makes_its_line_unreadable(report, save, damage):
    result = report.json(save(log(BLOCKED, BLOCKED | damage)))
    assert (result["models"][0]["requests"], result["lines"]["unreadable"]) == (1, 1)


@pytest.mark.large
def test_a_culprit_that_comes_after_5000_other_functions_is_named(report, save):
    noise = [
        line(*(cause("event_loop", 1, function=f"f{n}.{k}") for k in range(10))) for n in range(500)
    ]
    verdict = report.model(save(log(*noise, *[BLOCKED] * 100)))["verdict"]
    assert (verdict["function"], verdict["share"]) == ("forward", approx(13 / 15))


SLOTS = {"kind": "semaphore", "slots": 2, "function": "serve", "file": "app.py", "line": 7}


@pytest.mark.parametrize(
    ("holder", "words"),
    [(FORWARD, "`predict` holds it, in `forward`"), ({}, "holder is not known")],
)
def test_contention_names_the_resource_its_size_its_line_and_its_holder(model, holder, words):
    waits = cause("contention", 70, resource=SLOTS, **holder)
    verdict = model(*[line(waits, cause("awaiting", 30))] * 10)["verdict"]
    assert (verdict["cause"], verdict["alarm"], verdict["resource"]) == ("contention", True, SLOTS)
    assert verdict["function"] == holder.get("function")
    assert "waiting for a semaphore of 2, in `serve` (app.py:7)" in verdict["sentence"]
    assert words in verdict["sentence"]


@pytest.mark.parametrize(
    ("name", "activity", "words"),
    [
        ("event_loop", "http_middleware", 'layers of `@app.middleware("http")`'),
        ("running", "compression", "compresslevel=1"),
        ("gil", "thread_hops", "a hop to a thread for each"),
        ("event_loop", "encoding", "already encoded"),
        ("event_loop", "parsing", "smaller body"),
        ("event_loop", "setup", "once, at start-up"),
        ("queue", "batcher", "queue of a batcher of the app's, which is busy in `forward`"),
        ("awaiting", "future", "`enqueue()`"),
        ("cpu_wait", "paused", "the process was paused"),
    ],
)
def test_an_activity_is_named_in_the_users_words(model, name, activity, words):
    lines = [line(cause(name, 80, activity=activity, **FORWARD), cause("running", 20))] * 10
    sentence = model(*lines)["verdict"]["sentence"]
    assert words in sentence
    assert "holding requests up" not in sentence
    assert "to_thread" not in sentence


def test_the_servers_own_work_is_not_called_code_outside_any_request(model):
    parsing = cause("event_loop", 80, route="", function="data_received", activity="framework")
    assert "The server's own work blocks it" in model(*[line(parsing)] * 10)["verdict"]["sentence"]
