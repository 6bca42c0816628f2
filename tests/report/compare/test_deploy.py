"""What a deploy changed: which function, the rate, and the two sides of a moment in one log."""

import random
import re
from itertools import pairwise

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import cause, line, log, scrape

MOMENT = "2001-09-09T01:48:20Z"  # 100 s after the lines' first time.


def sampled(seed, count=300, start=0, file="app.py", first_line=10, **functions):
    """Return lines of a handler that calls some functions, with a sample every 10 ms."""
    chance, lines = random.Random(seed), []
    for number in range(count):
        times = {name: ms * chance.uniform(0.9, 1.1) for name, ms in functions.items()}
        total = sum(times.values())
        hits = chance.choices(list(times), list(times.values()), k=round(total / 10))
        causes = []
        for at, name in enumerate(times, first_line):
            stack = [["ask", file, 1], [name, file, at]]
            if ms := total * hits.count(name) / len(hits):
                causes.append(cause("blocked", ms, function=name, file=file, line=at, stack=stack))
        lines.append(line(*causes, at=start + number / 5))
    return log(*lines)


@pytest.fixture
def before(save):
    return save(sampled(1, lookup=5, model=50), "before")


def results(model):
    return {each["function"]: each["per_request"]["result"] for each in model["functions"]}


@pytest.mark.parametrize("edit", [{}, {"first_line": 30}, {"file": "moved.py"}])
def test_the_function_that_changed_is_named_and_not_the_largest(compare, save, before, edit):
    after = save(sampled(2, lookup=20, model=50, **edit))
    model = compare.model(before, after)
    verdict, place = model["verdict"], (edit.get("file", "app.py"), edit.get("first_line", 10))
    assert (verdict["function"], verdict["file"], verdict["line"]) == ("lookup", *place)
    assert re.findall("`(.*?)`", verdict["sentence"]) == ["lookup"]
    assert "outside any step" not in verdict["sentence"]
    assert results(model) == {"lookup": "slower", "model": "no_clear_change"}
    assert model["functions"][0]["per_request"]["change_seconds"] == approx(0.015, rel=0.15)
    assert model["causes"][0]["function"] == "lookup"
    assert compare.model(after, before)["verdict"]["function"] == "lookup"


def test_a_function_that_is_new_or_gone(compare, save, before):
    after = save(sampled(2, lookup=5, model=50, audit=8))
    model = compare.model(before, after)
    assert "`audit` (app.py:12) is new" in model["verdict"]["sentence"]
    assert [each["status"] for each in model["functions"]] == ["new", None, None]
    assert "`audit` (app.py:12) is gone" in compare.run(after, before)[1]


def test_functions_that_cancel_out_are_named(compare, save, before):
    model = compare.model(before, save(sampled(2, lookup=25, model=30)))
    assert results(model) == {"lookup": "slower", "model": "faster"}
    assert set(re.findall("`(.*?)`", model["verdict"]["sentence"])) == {"lookup", "model"}


def test_functions_of_one_name_in_two_files_stay_apart(compare, save):
    def side(ms):
        files = {"a.py": 50, "b.py": ms}
        causes = [cause("running", t, function="run", file=f, line=1) for f, t in files.items()]
        return save(log(*[line(*causes)] * 50), str(ms))

    assert compare.model(side(5), side(20))["verdict"]["file"] == "b.py"


def test_many_functions_that_have_not_changed(compare, save):
    functions = {f"f{number}": 1 + number for number in range(12)}
    runs = [save(sampled(seed, 100, **functions), str(seed)) for seed in range(6)]
    found = {r for pair in pairwise(runs) for r in results(compare.model(*pair)).values()}
    assert found == {"no_clear_change"}


def test_a_small_side_effect_and_a_stray_sample_are_left_out(compare, save):
    def side(queued_ms, core_ms):
        code = {"function": "classify", "file": "app.py", "line": 3}
        waits = [cause("event_loop", queued_ms, **code), cause("cpu_wait", core_ms, **code)]
        usual = line(*waits, cause("running", 22, **code))
        stray = line(*waits, cause("running", 22, function="validate", file="lib.py"), weight=20)
        return save(log(*[usual] * 200, stray), str(queued_ms))

    model = compare.model(side(155, 0.2), side(62, 3))
    assert "while `classify` (app.py:3) blocks it" in model["verdict"]["sentence"]
    assert "waiting for a core" not in model["verdict"]["sentence"]
    assert {each["wait"] for each in model["functions"]} == {None, "event_loop", "cpu_wait"}
    assert {each["function"] for each in model["functions"]} == {"classify"}


def test_the_page_draws_the_difference_of_the_stacks(compare, save, before, tmp_path):
    after = save(sampled(2, model=50, audit=20, first_line=30))
    compare.run(before, after, "--html", tmp_path / "page.html")
    boxes = re.findall(
        r'class="(\w*)" title.*--depth:(\d)">(.*)<', (tmp_path / "page.html").read_text()
    )
    assert boxes == [
        ("slower", "0", "blocked"),
        ("slower", "1", "ask (app.py:1)"),
        ("", "2", "model (app.py:30)"),
        ("slower", "2", "audit (app.py:31)"),
        ("faster", "2", "lookup (app.py:10)"),
    ]


def closed_loop(seed, ms, clients=8, seconds=10):
    """One worker takes its clients in a random order, so that their times vary widely."""
    chance, now, lines = random.Random(seed), 0.0, []
    waiting = [0.0] * clients
    while now < seconds:
        now += ms / 1000 * chance.uniform(0.7, 1.3)
        arrived = waiting.pop(chance.randrange(clients))
        lines.append(line(ms=1000 * (now - arrived), at=arrived))
        waiting.append(now + 0.0005)
    return log(*lines)


def open_loop(seed, rate, ms=50, seconds=10, *, is_even=False):
    chance, now, ended = random.Random(seed), 0.0, []
    while (now := now + (1 / rate if is_even else chance.expovariate(rate))) < seconds:
        took = ms * chance.lognormvariate(0, 0.3)
        ended.append((now + took / 1000, took, now))
    return log(*(line(ms=took, at=at) for _, took, at in sorted(ended)))


def test_with_a_fixed_number_of_clients_the_rate_decides(compare, save):
    sides = save(closed_loop(1, 10_000 / 131), "before"), save(closed_loop(2, 10_000 / 87))
    model = compare.model(*sides)
    rates = [model[side]["requests_per_second"] for side in ("before", "after")]
    assert rates == approx([13.1, 8.7], rel=0.05)
    assert (model["verdict"]["result"], model["rate"]["result"]) == ("slower", "slower")
    assert model["rate"]["clients"] == approx(8, abs=0.5)
    assert "8 requests open at all times" in model["verdict"]["sentence"]
    assert compare.model(*reversed(sides))["verdict"]["result"] == "faster"
    assert compare.limit("mean>+20%", *sides) == (3, "failed")


def test_a_fixed_number_of_clients_and_no_change(compare, save):
    runs = [save(closed_loop(seed, 80), str(seed)) for seed in range(8)]
    models = [compare.model(runs[index - 1], each) for index, each in enumerate(runs)]
    assert {each["verdict"]["result"] for each in models} == {"no_clear_change"}


@pytest.mark.parametrize("is_even", [False, True])
def test_more_load_is_no_speed_up(compare, save, is_even):
    quiet, busy = (save(open_loop(n, n, is_even=is_even), str(n)) for n in (40, 100))
    model = compare.model(quiet, busy)
    assert (model["verdict"]["result"], model["rate"]["result"]) == (
        "no_clear_change",
        "cannot_tell",
    )
    assert "may be the load and not the server" in model["verdict"]["sentence"]


def test_evenly_paced_load_that_rises_a_little_is_no_speed_up(compare, save):
    def side(rate):
        return save(log(*(line(ms=50, at=n / rate) for n in range(500))), str(rate))

    model = compare.model(side(100), side(104))
    assert (model["verdict"]["result"], model["rate"]["result"]) == ("no_clear_change",) * 2


def test_a_pause_before_the_load_is_not_in_the_rate(compare, save):
    with_trial = save(log(line(ms=50, at=-60)) + closed_loop(1, 50), "before")
    model = compare.model(with_trial, save(closed_loop(2, 50)))
    assert model["before"]["requests_per_second"] == approx(20, rel=0.05)


def test_a_scrape_has_no_rate(compare, save):
    model = compare.model(save(scrape([20] * 50), "before"), save(open_loop(1, 20)))
    assert (model["before"]["requests_per_second"], model["rate"]) == (None, None)
    assert model["after"]["requests_per_second"] == approx(20, rel=0.15)


@pytest.fixture
def deployed(save):
    return save(sampled(1, lookup=5, model=50) + sampled(2, 200, 100, lookup=20, model=50), "log")


def counts(model):
    return model["before"]["requests"], model["after"]["requests"]


def test_one_source_is_split_at_a_moment(compare, deployed, monkeypatch):
    model = compare.model(deployed, "--split", MOMENT)
    assert (counts(model), model["verdict"]["function"]) == ((300, 200), "lookup")
    with deployed.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert compare.model("-", "--split", MOMENT) == model


def test_since_and_until(compare, deployed):
    period = "--since", "2001-09-09T01:47:20Z", "--until", "2001-09-09T01:48:30Z"
    assert counts(compare.model(deployed, "--split", MOMENT, *period)) == (100, 50)
    assert counts(compare.model(deployed, deployed, *period)) == (150, 150)


def test_a_split_that_cannot_be_made(compare, deployed, save):
    assert "no request is after --split. The logs run" in compare.error(deployed, "--split", "1m")
    assert "is before --split" in compare.error(deployed, "--split", "2000-01-01")
    assert "name only one" in compare.error(deployed, deployed, "--split", MOMENT)
    assert "between --since and" in compare.error(deployed, "--split", MOMENT, "--since", "1m")
    assert "--split takes only logs" in compare.error(save(scrape([20])), "--split", MOMENT)
