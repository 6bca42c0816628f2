"""Capacity, targets and fixes, from logs whose needs are known. Times are in ms."""

import random
from math import ceil
from math import log as ln

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import FORWARD, MODEL, cause, line, log, sample, scrape, server, unsampled
from stepwatch._report.findings.live import examine_live
from stepwatch._report.read.reader import LineReader

CODE = {"function": "forward", "file": "model.py", "line": 41, "in_app": True}
SLOTS = {"kind": "semaphore", "slots": 2, "function": "serve", "file": "app.py", "line": 7}


def need(kind, ms, **fields):
    return {"kind": kind, "seconds": ms / 1000, **CODE, **fields}


def steady(causes, needs, rate, count=200, keys=(), **facts):
    keys = {"needs": needs, "server": server(**facts), **dict(keys)}
    return [line(*causes, at=number / rate, **keys) for number in range(count)]


def on_the_loop(gil_ms, cpu_ms, **code):
    """Return the causes and needs of 20 ms on the loop, with 8 clients."""
    waits = cause("server_queue", 140, root="event_loop", activity=code.get("activity"), **FORWARD)
    needs = [
        need(kind, ms, **code)
        for kind, ms in (("event_loop", 20), ("gil", gil_ms), ("cpu", cpu_ms))
    ]
    return [waits, cause("running", 20, **FORWARD)], needs


def at_a_semaphore(kind="semaphore", slots=2, is_holder_seen=True):
    resource = SLOTS | {"kind": kind, "slots": slots}
    needs = [need(kind, 30, name="app.py:7", slots=slots)] * is_holder_seen + [
        need("event_loop", 1)
    ]
    return [cause("contention", 270, resource=resource), cause("awaiting", 30, **FORWARD)], needs


@pytest.fixture
def model(report, save):
    return lambda lines, *options: report.model(save(log(*lines)), *options)


def fixes(found):
    return [(each["action"], each["max_requests_per_second"]) for each in found["fixes"]]


def about(value):
    return approx(value, rel=0.06)


@pytest.mark.parametrize(("workers", "most"), [(1, 50), (2, 100)])
def test_light_traffic_gives_the_capacity_by_the_utilisation_law(model, workers, most):
    needs = [need("event_loop", 20), need("cpu", 5)]
    found = model(steady([cause("blocked", 20, **FORWARD)], needs, rate=5, workers=workers))
    capacity = found["capacity"]
    assert capacity["requests_per_second"] == about(5)
    assert capacity["max_requests_per_second"] == approx(most)
    assert capacity["utilization"] == about(5 / most)
    assert capacity["limit"] == {"kind": "event_loop", "slots": workers} | {
        key: CODE[key] for key in ("function", "file", "line")
    }
    assert not capacity["overloaded"]
    assert "a ceiling" in capacity["sentence"]


def test_sampled_requests_stand_for_the_others_and_a_pause_is_no_traffic(model):
    sampled = steady([cause("running", 10)], [need("event_loop", 10)], 5, 50, {"weight": 3})
    later = [unsampled(10, at=3600 + number / 5) for number in range(150)]
    capacity = model(sampled + later)["capacity"]
    assert capacity["max_requests_per_second"] == approx(100)
    assert capacity["requests_per_second"] == about(5)


def test_the_cpu_clock_counts_what_the_samples_miss(model):
    rates = {"requests_per_second": 500, "cpu_rate": 0.53, "loop_cpu_rate": 0.51}
    needs = [need("event_loop", 0.2), need("cpu", 0.2)]
    lines = steady([cause("running", 0.2)], needs, 500, **rates)
    assert model(lines)["capacity"]["max_requests_per_second"] == approx(1000)


def test_the_loop_needs_its_cpu_time_on_top_of_a_blocking_call(model):
    rates = {"requests_per_second": 10, "cpu_rate": 0.05, "loop_cpu_rate": 0.04}
    lines = steady([cause("blocked", 20, **FORWARD)], [need("event_loop", 20)], 10, **rates)
    assert model(lines)["capacity"]["max_requests_per_second"] == approx(1 / 0.023)


def test_two_models_share_the_server_at_todays_mix(report, save):
    def lines(name, ms, rate):
        needs = [need("event_loop", ms)]
        return steady([cause("blocked", ms)], needs, rate, 20 * rate, {"model": name})

    models = report.json(save(log(*lines("a", 10, 20), *lines("b", 60, 5))))["models"]
    assert [each["capacity"]["utilization"] for each in models] == [about(0.5)] * 2
    assert [each["capacity"]["max_requests_per_second"] for each in models] == approx([40, 10])


@pytest.mark.parametrize(
    ("rate", "is_overloaded"), [(60, True), (49, False), pytest.param(3000, False, id="a burst")]
)
def test_overloaded_means_that_requests_arrive_faster_than_they_end(model, rate, is_overloaded):
    lines, keys = [], {"needs": [need("event_loop", 20)], "server": server()}
    for number in range(300):
        wait = max(number * (20 - 1000 / rate), 140)
        waits = cause("server_queue", wait, root="event_loop", **FORWARD)
        lines.append(line(waits, cause("blocked", 20), at=number / rate + wait / 1000, **keys))
    capacity = model(lines)["capacity"]
    assert capacity["overloaded"] is is_overloaded
    assert capacity["requests_per_second"] == about(min(rate, 50))


@pytest.mark.parametrize(
    ("case", "rate", "facts", "expected"),
    [
        (on_the_loop(0, 0.1), 50, {}, [("use_thread", about(300)), ("add_workers", about(100))]),
        (on_the_loop(0, 20), 50, {}, [("use_thread", about(100)), ("add_workers", about(100))]),
        (on_the_loop(19, 20), 50, {}, [("add_workers", about(100))]),
        (on_the_loop(19, 20), 50, {"cores": 8.0}, [("add_workers", about(200))]),
        (
            on_the_loop(0, 0.1),
            50,
            {"cores": 64.0},
            [("use_thread", about(1600)), ("add_workers", about(100))],
        ),
        (
            on_the_loop(0, 0.1),
            50,
            {"uses_gpu": True},
            [("use_thread", None), ("add_workers", None)],
        ),
        (on_the_loop(0, 20, in_app=False), 50, {}, [("add_workers", about(100))]),
        (on_the_loop(0, 20, activity="setup"), 50, {}, [("do_less", None)]),
        (on_the_loop(1, 40), 50, {}, [("do_less", None), ("add_cores", about(100))]),
        (on_the_loop(19, 20), 100, {"workers": 2}, [("do_less", None), ("add_cores", about(200))]),
        (at_a_semaphore(), 66, {}, [("raise_limit", about(266)), ("add_workers", None)]),
        (at_a_semaphore("lock", 1), 33, {}, [("add_workers", None), ("do_less", None)]),
    ],
)
def test_each_fix_has_the_gain_that_the_same_sum_gives(model, case, rate, facts, expected):
    found = model(steady(*case, rate, **facts))
    assert fixes(found) == expected
    assert found["verdict"]["sentence"].endswith(found["fixes"][0]["sentence"])


def test_the_advice_says_why_a_thread_will_not_help(model):
    assert model(steady(*on_the_loop(19.2, 20), 50))["fixes"][0]["sentence"] == (
        "`forward` holds the GIL for 96% of its 20.0 ms, so a thread will not help. Run 2 workers. "
        "That would serve about 100 requests a second, against 50 now."
    )


def test_a_thread_that_only_lets_short_requests_past_is_offered_as_that(model):
    short = line(cause("server_queue", 30, root="event_loop", **FORWARD), cause("running", 1))
    lines = steady(*on_the_loop(19, 20), 20) + [short | {"route": "/quick"}] * 2000
    last = model(lines)["fixes"][-1]
    assert (last["action"], last["max_requests_per_second"]) == ("use_thread", None)
    assert "adds no capacity" in last["sentence"]


@pytest.mark.parametrize(
    ("facts", "action", "words"),
    [
        ({"throttled_share": 0.9, "cpu_rate": 1.9}, "add_cores", "throttled in 90%"),
        ({"cpu_rate": 0.5}, "add_cores", "Other processes take the cores"),
        ({"cpu_rate": 1.9, "native_threads": {"torch": 8}}, "fewer_threads", "8 native threads"),
        (
            {"cpu_rate": 1.9, "throttled_share": 0.9, "native_threads": {"torch": 64}},
            "fewer_threads",
            "64 native",
        ),
        (
            {"cpu_rate": 1.9, "native_threads": {"torch": 1, "openmp": 2}},
            "do_less",
            "cores are full",
        ),
        ({"cpu_rate": 1.9, "native_threads": {"openblas": 2}}, "fewer_threads", "2 native threads"),
        (
            {"cpu_rate": 1.9, "native_threads": {"openblas": 2}, "native_cpu_rate": 0.01},
            "do_less",
            "cores are full",
        ),
        ({"cpu_rate": 1.9}, "do_less", "batch requests, or use a smaller or quantised model"),
    ],
)
def test_throttling_rivals_and_own_threads_are_told_apart(model, facts, action, words):
    causes = [cause("cpu_wait", 60, **FORWARD), cause("running", 20, **FORWARD)]
    rate = facts["cpu_rate"] / 0.02
    facts = {"requests_per_second": rate, "loop_cpu_rate": 0.01, "native_cpu_rate": 1.0} | facts
    first, *others = model(steady(causes, [need("cpu", 20)], rate, **facts))["fixes"]
    assert first["action"] == action
    assert words in first["sentence"]
    assert {each["action"] for each in others} <= {"do_less", "add_cores"}


def test_a_smaller_model_is_not_advised_if_the_framework_fills_the_cores(model):
    needs = [need("cpu", 9, in_app=False, function="send", activity="framework"), need("cpu", 1)]
    causes = [cause("cpu_wait", 60), cause("running", 10)]
    first, _ = model(steady(causes, needs, 200, cpu_rate=1.9))["fixes"]
    assert first["action"] == "do_less"
    assert first["sentence"].endswith("the server and the framework take most of the CPU time.")


@pytest.mark.parametrize(
    ("cpu_ms", "rate", "is_advised"), [(4, 75, False), (20, 10, True), (4, 240, True)]
)
def test_fewer_chunks_are_advised_only_if_the_cpu_clock_agrees(model, cpu_ms, rate, is_advised):
    causes = [cause("blocked", 70, **FORWARD), cause("awaiting", 30, activity="thread_hops")]
    rates = {"requests_per_second": rate, "cpu_rate": rate * cpu_ms / 1000, "loop_cpu_rate": 0.01}
    found = model(steady(causes, [need("cpu", cpu_ms)], rate, **rates))
    assert any("larger chunks" in each["sentence"] for each in found["fixes"]) is is_advised


def test_a_wait_for_the_gil_on_full_cores_gets_the_fixes_for_the_cores(model):
    causes = [cause("gil", 60, **FORWARD), cause("running", 20, **FORWARD)]
    facts = {"native_threads": {"openmp": 2}, "native_cpu_rate": 0.6}
    facts |= {"requests_per_second": 98, "cpu_rate": 1.96, "loop_cpu_rate": 0.01}
    found = model(steady(causes, [need("cpu", 20), need("gil", 3)], 98, **facts))
    assert found["fixes"][0]["action"] == "fewer_threads"


def test_a_wait_for_the_gil_on_one_idle_core_is_not_blamed_on_other_processes(model):
    causes = [cause("gil", 18, **FORWARD), cause("running", 20, **FORWARD)]
    rates = {"requests_per_second": 20, "cpu_rate": 0.43, "loop_cpu_rate": 0.01}
    found = model(steady(causes, [need("cpu", 20), need("gil", 20)], 20, cores=1, **rates))
    assert found["fixes"][0]["action"] == "do_less"
    assert not any("Other processes" in each["sentence"] for each in found["fixes"])


def test_native_threads_count_although_they_are_idle_in_most_seconds(model):
    def lines(count, native_cpu_rate):
        facts = {"native_threads": {"torch": 16}, "native_cpu_rate": native_cpu_rate}
        return steady(causes, [need("cpu", 20)], 20, count, throttled_share=0.6, **facts)

    causes = [cause("cpu_wait", 60, **FORWARD), cause("running", 20, **FORWARD)]
    assert model(lines(150, 0.0) + lines(50, 1.5))["fixes"][0]["action"] == "fewer_threads"


def test_threads_that_fight_over_the_gil_get_workers_while_a_core_is_free(model):
    causes = [cause("gil", 200, **FORWARD), cause("running", 120, **FORWARD)]
    rates = {"requests_per_second": 25, "cpu_rate": 1.08, "loop_cpu_rate": 0.1}
    found = model(steady(causes, [need("gil", 24), need("cpu", 27)], 25, **rates))
    assert found["capacity"]["limit"]["function"] == "forward"
    assert found["capacity"]["max_requests_per_second"] == about(27 / 24 / 0.042)
    assert fixes(found) == [("add_workers", about(2 / 0.042))]


def test_a_holder_that_cannot_be_seen_still_bounds_the_capacity_but_gives_no_gain(model):
    found = model(steady(*at_a_semaphore("connection_pool", is_holder_seen=False), 66))
    assert found["capacity"]["limit"]["kind"] == "connection_pool"
    assert 66 * 0.9 < found["capacity"]["max_requests_per_second"] < 66 * 1.2
    assert fixes(found) == [("raise_limit", None)]


def test_a_future_that_something_unseen_resolves_leaves_the_capacity_unknown(model):
    in_a_process_pool = cause("awaiting", 130, activity="future", **FORWARD)
    found = model(steady([in_a_process_pool], [need("event_loop", 2)], 60))
    assert found["capacity"]["max_requests_per_second"] is None


def test_a_slow_upstream_gets_no_fix_and_a_declared_queue_no_capacity(model):
    needs = [need("event_loop", 1)]
    assert model(steady([cause("awaiting", 40)], needs, 100))["fixes"] == []
    queued = model(steady([cause("queue", 100), cause("awaiting", 40)], needs, 100))
    assert (queued["capacity"]["max_requests_per_second"], queued["fixes"]) == (None, [])


def test_a_connection_without_nodelay_is_named_and_rules_out_an_all_clear(model):
    lines = steady([cause("awaiting", 12)], [], 100, lacks_nodelay=True)
    sentence = model(lines)["verdict"]["sentence"]
    assert "TCP_NODELAY" in sentence
    assert "holding requests up" not in sentence


@pytest.mark.parametrize(
    ("kind", "target", "utilization"),
    [
        ("event_loop", "p95<200ms", 1 - 20 * ln(20) / 200),  # M/M/1: latency is exponential.
        ("event_loop", " Mean <= 0.05 S", 1 - 20 / 50),
        (
            "event_loop",
            "p95<10s",
            0.85,
        ),  # Theory gives 0.99, but the capacity is not known so well.
        ("gil", "mean<50ms", 1 - 20 / 50),  # Taking turns has the same mean.
    ],
)
def test_a_targets_rate_agrees_with_queueing_theory(model, kind, target, utilization):
    chance, lines = random.Random(1), []
    for number in range(3000):
        ms = chance.expovariate(1 / 20)
        keys = {"needs": [need(kind, ms)], "server": server()}
        lines.append(line(cause("running", ms), at=number / 22, **keys))
    found = model(lines, "--target", target)["capacity"]["target"]
    assert found["requests_per_second"] == approx(50 * utilization, rel=0.1)
    assert found["replicas_for_peak"] == 1
    assert found["replicas_for_three_times_peak"] == ceil(66 / (50 * utilization))


def test_a_target_that_no_rate_meets_gets_no_number(model):
    found = model(steady(*on_the_loop(0, 0), 50), "--target", "p95<10ms")["capacity"]["target"]
    assert found["requests_per_second"] is None
    assert found["sentence"].startswith("No rate keeps p95 under 10.0 ms")


def test_a_target_needs_diagnosis_and_a_well_formed_text(report, save, capsys):
    path = save(log(*[line(ms=10)] * 10))
    assert "--target needs" in report.json(path, "--target", "p95<1s")["warnings"][0]
    with pytest.raises(SystemExit):
        report.text(path, "--target", "p95")
    assert "needs a <, and quotes" in capsys.readouterr().err


def test_the_page_plots_latency_against_rate(report, save, tmp_path):
    path, page = save(log(*steady(*on_the_loop(0, 0), 50))), tmp_path / "page.html"
    assert "can take about 50" in report.text(path, "--html", page, "--target", "p99<100ms")
    assert "p99 over the target" in page.read_text()


def test_workers_that_started_after_the_recent_requests_are_not_advised():
    def traffic(text):
        (reader := LineReader()).read("source", text.splitlines())
        return reader.traffic()

    recent = log(*steady(*on_the_loop(19, 20), 50, workers=1))
    [found] = examine_live(traffic(scrape([20] * 200)), traffic(recent), 2, None)
    assert found.capacity.max_requests_per_second == approx(100)
    assert "add_workers" not in {each.kind.action for each in found.fixes}


def test_a_scrape_gives_the_capacity_though_not_the_rate(report, save):
    text = scrape([20] * 100) + sample("cause_seconds_total", 2, **MODEL, step="", cause="running")
    for resource, busy, slots in (("event_loop", 2, 2), ("gil", 2, 2), ("cpu", 2, 8)):
        text += sample("resource_busy_seconds_total", busy, resource=resource, pool="")
        text += sample("resource_slots", slots, resource=resource, pool="")
    found = report.model(save(text))
    assert found["capacity"]["requests_per_second"] is None
    assert found["capacity"]["max_requests_per_second"] == approx(100)
    assert fixes(found) == [("add_workers", approx(400))]


def blocking(ms, start, count=100, rate=5, **keys):
    keys = {"needs": [need("event_loop", ms)], "server": server()} | keys
    return [
        line(cause("blocked", ms, **FORWARD), at=start + n / rate, **keys) for n in range(count)
    ]


def test_a_model_that_loads_in_the_first_request_is_no_need(model):
    found = model(blocking(20_000, 0, count=1) + blocking(20, 20.1))
    assert found["capacity"]["max_requests_per_second"] == approx(50)


def test_a_log_that_spans_a_restart_gives_the_latest_server_of_each_model(report, save):
    before = blocking(100, 0, model="old", worker=1) + blocking(100, 0.1, worker=1)
    models = report.json(save(log(*before, *blocking(20, 60, worker=2))))["models"]
    rates = {each["model_name"]: each["capacity"]["max_requests_per_second"] for each in models}
    assert rates == approx({"m": 50, "old": 5})


def test_each_host_has_its_own_capacity(report, save):
    def on(host, rate):
        labels = {"model_name": "m", "model_version": "1", "hostname": host}
        return blocking(20, 0, 10 * rate, rate, labels=labels)

    path = save(log(*on("a", 40), *on("b", 4)))
    groups = report.json(path, "--by", "hostname")["models"]
    assert [each["capacity"]["max_requests_per_second"] for each in groups] == approx([50, 50])
    whole = report.model(path)["capacity"]
    assert (whole["replicas"], whole["max_requests_per_second"]) == (2, approx(100))


def test_many_workers_that_are_each_seldom_busy_are_not_taken_for_full(model):
    waits, works = cause("server_queue", 20, root="event_loop", **FORWARD), cause("blocked", 20)
    keys = {"needs": [need("event_loop", 20)], "server": server(workers=8, cores=8.0)}
    lines = [line(works, at=n / 8, worker=n % 8, **keys) for n in range(200)]
    lines += [line(waits, works, at=n / 8 + 0.02, worker=n % 8, **keys) for n in range(200)]
    assert model(lines)["capacity"]["max_requests_per_second"] == approx(400)


def test_a_target_is_judged_by_each_models_own_times(report, save):
    keys = {"needs": [need("event_loop", 1)], "server": server(), "model": "stream"}
    streams = [line(cause("awaiting", 5000), at=n, **keys) for n in range(20)]
    path = save(log(*blocking(6, 0, model="embed"), *streams))
    models = report.json(path, "--target", "p95<200ms")["models"]
    embed, stream = (each["capacity"]["target"]["requests_per_second"] for each in models)
    assert embed > 100
    assert stream is None


def test_requests_still_vary_if_only_some_waits_at_the_server_were_measured(model):
    lines = steady(*on_the_loop(0, 0), 50)
    for each in lines[1::2]:
        each |= {"server_queue_seconds": None, "causes": each["causes"][1:]}
    assert "alike" not in model(lines, "--target", "p95<1s")["capacity"]["target"]["sentence"]


def test_twice_the_capacity_takes_twice_the_replicas(model):
    lines = []
    for host in "abc":
        lines += steady(*on_the_loop(1, 40), 50, keys={"labels": MODEL | {"hostname": host}})
    last = model(lines)["fixes"][-1]
    assert last["sentence"].startswith("Run 6 replicas")
    assert last["max_requests_per_second"] == about(300)
