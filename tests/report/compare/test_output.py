"""The terminal, the JSON and the page."""

import re
import shlex
from datetime import date, datetime, time

import pytest
from pytest import approx  # noqa: PT013

from report.diagnosed import cause, line, log, server
from support import ROOT

MANUAL = (ROOT / "docs" / "compare.md").read_text()
JSON_FIELDS = (ROOT / "docs" / "reference" / "compare-json.md").read_text()


@pytest.fixture
def sides(save):
    def side(name, ms):
        return save(log(*[line(ms=10 + ms, steps={"fetch": 10, "predict": ms})] * 100), name)

    return side("before", 20), side("after", 35)


def test_the_terminal(compare, sides):
    status, out, err = compare.run(*sides)
    assert (status, err) == (0, "")
    assert "Slower: the mean went from 30.0 ms to 45.0 ms (+50%; +50% to +50%)." in out
    assert "`predict` explains it, with +15.0 ms." in out
    assert "predict 20.0 35.0 +15.0 +75% +75% to +75% slower" in out
    assert "cannot know of drift" in out


def test_the_json(compare, sides):
    found = compare.json(*sides)
    assert (found["stepwatch_compare"], found["confidence"]) == (1, 0.99)
    assert found["models"][0]["total"]["p95"] == {
        "before_seconds": approx(0.03),
        "after_seconds": approx(0.045),
        "change_seconds": approx(0.015),
        "interval_seconds": approx([0.015, 0.015]),
        "change": approx(0.5),
        "interval": approx([0.5, 0.5]),
        "result": "slower",
    }


def test_the_manual_has_every_field_of_the_json(compare, sides):
    _, out, _ = compare.run("--json", "--fail-if", "p95>+5%", *sides)
    assert {key for key in re.findall(r'"(\w+)":', out) if f"`{key}`" not in JSON_FIELDS} == set()


def test_the_manuals_commands_run(compare, run, save, tmp_path, monkeypatch):
    sides = {"before": run(predict=20), "after": run(version="2", predict=30)}
    for name, paths in sides.items():
        paths["scrape"].rename(tmp_path / f"{name}.prom")
        save(paths["json"].read_bytes(), f"{name}.jsonl")
    save(b"".join(paths["json"].read_bytes() for paths in sides.values()), "canary.jsonl")
    today = datetime.combine(date.today(), time(14, 29)).timestamp() - 1e9
    steps = [{"predict": 20 if at < 60 else 30} for at in range(120)]
    lines = (line(ms=each["predict"], steps=each, at=today + at) for at, each in enumerate(steps))
    save(log(*lines), "requests.jsonl")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"(?m)^stepwatch compare (.*)", MANUAL)
    results = [compare.run(*shlex.split(each)) for each in commands]
    assert [status for status, *_ in results] == [0, 3, 0, 0]
    assert all("`predict` explains it" in out for _, out, _ in results)


def test_the_manuals_limits_mean_what_it_says(compare, save):
    def side(ms, gc, outcome):
        causes = cause("running", ms / 2), cause("gc", gc)
        keys = {
            "needs": [{"kind": "event_loop", "seconds": ms / 1000}],
            "server": server(),
            "outcome": outcome,
        }
        lines = (line(*causes, steps={"predict": ms / 2}, at=3 * n, **keys) for n in range(400))
        return save(log(*lines), str(ms))

    fast, slow = side(5, gc=1, outcome="ok"), side(2200, gc=9, outcome="error")
    limits = re.findall(r"(?m)^\| `'(.*?)'`", MANUAL)
    assert [compare.limit(each, fast, slow) for each in limits] == [(3, "failed")] * 10
    assert [compare.limit(each, slow, fast) for each in limits] == [(0, "within")] * 10


def test_json_has_no_infinity(compare, save):
    few = save(log(line(ms=1)))
    assert compare.model(few, few)["total"]["mean"]["interval_seconds"] == [None, None]


def test_the_page_is_written_even_if_a_limit_fails(compare, sides, tmp_path):
    path = tmp_path / "page.html"
    assert compare.run(*sides, "--html", path, "--fail-if", "p95>+5%")[0] == 3
    page = path.read_text("utf-8")
    assert "<code>predict</code> explains it" in page
    assert "FAILED: p95&gt;+5%" in page
    assert not re.search(r"<script|src=|https?://", page)


def test_the_page_overwrites_no_log(compare, sides):
    assert "must end in .html" in compare.error(*sides, "--html", sides[0])
    assert compare.model(*sides)["before"]["requests"] == 100


def test_names_stay_text(compare, save, tmp_path):
    name, path = "<img x>[red]\x1b[2J", tmp_path / "page.html"
    sides = (save(log(*[line(ms=t, steps={name: t}, model=name)] * 20), str(t)) for t in (1, 2))
    _, out, _ = compare.run(*sides, "--html", path, "--fail-if", f"{name}.mean>+1%")
    assert (out.count(r"<img x>[red]\x1b[2J"), "\x1b" in out) == (5, False)
    assert "<img" not in path.read_text("utf-8")


def test_an_option_may_come_between_the_sources(compare, sides):
    assert compare.run(sides[0], "--fail-if", "p95>+5%", sides[1])[0] == 3


def test_a_run_that_swings_slowly_says_why_its_intervals_are_wide(compare, save, sides):
    swinging = save(log(*(line(ms=300 if 100 < at < 300 else 10) for at in range(500))))
    model = compare.model(swinging, sides[0])
    assert model["verdict"]["result"] == "no_clear_change"
    mean = model["total"]["mean"]
    assert mean["interval_seconds"][0] == -mean["before_seconds"]
    assert [each[:37] for each in model["notes"]] == ["Times swing slowly on the before side"]
