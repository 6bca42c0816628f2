"""Each format, alone and mixed, as users really keep it."""

import gzip
import json

import pytest
from pytest import approx  # noqa: PT013

from stepwatch import request

KSERVE = "kserve.trace requestId: {}, preprocess_ms: 1.0, explain_ms: 0, predict_ms: 9.0, postprocess_ms: 5e-05\n"  # noqa: E501


def test_kserve_log(report, recorded):
    model = report.model(recorded / "kserve-trace.log")
    assert (model["model_name"], model["requests"], model["errors"]) == (None, 3, 1)
    assert model["total"]["mean_seconds"] == approx((0.027875662 + 0.035902262) / 2)
    assert {name: part["count"] for name, part in model["parts"].items()} == {
        "preprocess": 2,
        "predict": 1,
        "explain": 1,
        "postprocess": 2,
        "(outside steps)": 2,
    }
    assert model["parts"]["explain"]["p50_seconds"] == approx(0.030308485031)
    assert [each["request_id"] for each in model["slowest"]] == ["N.A.", "abc-1"]


def test_kserve_ids_are_the_clients_text(report, save):
    ids = ["N.A.", "N.A.", '{"stepwatch": 9}', "a, preprocess_ms: 7, total_ms: 1"]
    model = report.model(save("".join(map(KSERVE.format, ids))))
    assert [each["request_id"] for each in model["slowest"]] == ids
    assert model["total"]["mean_seconds"] == approx(0.01000005)


def test_kserve_scrape(report, recorded):
    model = report.model(recorded / "kserve-metrics.txt")
    assert (model["requests"], model["errors"], model["total"]) == (3, None, None)
    assert model["shares"]["explain"] == approx(30.3266 / 63.457, rel=1e-3)


def test_a_request_in_several_formats_counts_once(traffic, report, save):
    for _ in range(3):
        traffic.serve(predict=10)
    kserve = save("".join(KSERVE.format(f"req-{at}") for at in (1, 2, 3)))
    model = report.model(kserve, traffic.latency, traffic.json, traffic.json)
    assert (model["source"], model["requests"]) == ("JSON lines", 3)
    assert "Left out, so that none counts twice: 3 requests in latency lines." in model["notes"]


def test_another_servers_kserve_lines_are_kept(traffic, report, recorded):
    traffic.serve(predict=10)
    traffic.serve(predict=10)
    assert len(report.json(traffic.latency, recorded / "kserve-trace.log")["models"]) == 2


def test_whole_latency_lines_win_over_filtered_json(traffic, report):
    traffic.start(slower_than=0.05)
    for ms in (1, 1, 1, 97):
        traffic.serve(predict=ms)
    model = report.model(traffic.json, traffic.latency)
    assert (model["requests"], model["total"]["mean_seconds"]) == (4, approx(0.025))


def test_scrapes_of_replicas_add_up_on_the_bounds_that_they_share(traffic, report, save):
    scrapes = []
    for buckets in ([0.01, 0.02], [0.01, 0.015, 0.02]):
        traffic.start(buckets=buckets)
        traffic.serve(predict=12)
        scrapes.append(save(traffic.scrape.read_bytes(), str(buckets)))
    predict = report.model(*scrapes)["parts"]["predict"]
    assert (predict["count"], predict["p50_seconds"]) == (2, approx(0.015))


def each_line(change):
    return lambda text: "".join(map(change, text.splitlines(keepends=True)))


def docker(line, size=16384):
    return "".join(
        json.dumps({"log": line[at : at + size], "stream": "stderr", "time": "2026"}) + "\n"
        for at in range(0, len(line), size)
    )


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "spaces": each_line(lambda line: f"  {line[:-1]} \t\n\n"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "other bytes": lambda text: b"\xff\x00 caf\xe9\n" + text.encode(),
}
LOGGED = {
    "kubectl": each_line(lambda line: f"[pod/m-7d/app] 2026-01-05T09:30:01.042Z {line}"),
    "colors": each_line(lambda line: f"\x1b[32mweb-1 | \x1b[0m{line[:-1]}\x1b[0m\n"),
    "non-breaking spaces": lambda text: text.replace(" ", "\xa0"),
    "double spaces": lambda text: text.replace(" ", "  "),
    "fields in the prefix": each_line(lambda line: f'pod=a user="it\'s" {{"b": 1}} {line}'),
    "logfmt": each_line(lambda line: f"level=info msg={line}"),
    "docker": each_line(docker),
    "formatter": each_line(lambda line: json.dumps({"level": "info", "message": line[:-1]}) + "\n"),
    "other lines": each_line(lambda line: f'INFO: "GET /" 200\n{{"a": 1}}\n[1]\n{{"b\n{line}'),
}


@pytest.mark.parametrize("source", ["json", "latency", "scrape", "kserve", "torchserve"])
def test_files_as_users_keep_them(traffic, report, save, recorded, source):
    traffic.serve(preprocess=2, predict=10)
    with request(model_name="long"):  # Docker cuts this one's JSON line in two.
        for _ in range(200):
            traffic.steps(token=1)
    theirs = {"kserve": "kserve-trace.log", "torchserve": "model_metrics.log"}
    path = recorded / theirs[source] if source in theirs else getattr(traffic, source)
    clean = report.json(path)["models"]
    for name, change in (SAVED if source == "scrape" else SAVED | LOGGED).items():
        changed = report.json(save(change(path.read_text())))
        assert (changed["models"], changed["warnings"]) == (clean, []), name


def test_json_lines_joined_into_an_array_on_one_line(traffic, report, save):
    for ms in (1, 2, 3):
        traffic.serve(predict=ms)
    array = "[" + ",".join(traffic.json.read_text().splitlines()) + "]"
    assert report.model(save(array)) == report.model(traffic.json)


def test_json_lines_that_another_program_rewrote(traffic, report, save):
    traffic.serve(predict=10)
    line = json.loads(traffic.json.read_text()) | {"message": "added", "a_later_field": 1}
    assert report.json(save(json.dumps(line, sort_keys=True))) == report.json(traffic.json)


@pytest.mark.parametrize("source", ["json", "latency"])
def test_damaged_lines_are_counted_and_leave_no_trace(traffic, report, save, source):
    traffic.serve(predict=125)
    good = getattr(traffic, source).read_text()
    number = "0.125" if source == "json" else "125.0"
    bad = [good.replace(number, each) for each in ("NaN", "-1", "1e999", '"x"', "null", "[]")]
    bad += [good[: len(good) // 2] + "\n", good[:-3] + "\n", "x" * (3 << 20) + "\n"]
    bad += ['{"stepwatch":1,"steps":' + "[" * 100_000 + "\n", '{"stepwatch":"1"}\n']
    result = report.json(path := save("".join([good, *bad, good])))
    assert result["lines"] == {"read": len(bad) + 2, "skipped": 0, "unreadable": len(bad)}
    (warning,) = result["warnings"]
    assert warning.startswith(f"{len(bad)} lines could not be read, first line 2 of {path}: ")
    assert result["models"] == report.json(save(good * 2, "clean"))["models"]


def test_no_change_to_a_line_crashes_any_output(traffic, report, save, recorded, tmp_path):
    with request(model_name="m"):
        traffic.steps(preprocess=1, predict=3)
    # The same changes must meet the same text in each run.
    fixed = {"time": "2026-01-05T09:30:01.042123+00:00", "worker": 7}
    entry = json.dumps(json.loads(traffic.json.read_text()) | fixed, separators=(",", ":"))
    texts = [f"{entry}\n", traffic.latency.read_text()] * 60
    texts += [path.read_text() for path in (traffic.scrape, *sorted(recorded.iterdir()))]
    pieces = ["", "0", "9e9", "-", "null", "true", '"', ",", "{}", ":", "nan", "inf", " ", "_sum"]
    lines = []
    for line in "".join(texts).splitlines() * 3:
        at = traffic.random.randrange(len(line) + 1)
        lines.append(
            line[:at] + traffic.random.choice(pieces) + line[at + traffic.random.randrange(6) :]
        )
    path = save("\n".join(lines).replace('"stepwatch":1', '"stepwatch": 1'))
    assert "could not be read" in report.text(path, "--html", tmp_path / "page.html")
    assert not {"NaN", "Infinity"} & set(report.text("--json", path).replace(",", " ").split())


def test_a_gzip_file_that_is_cut_short_gives_what_it_has(traffic, report, save):
    for _ in range(500):
        traffic.serve(predict=traffic.random.random())
    whole = gzip.compress(traffic.json.read_bytes())
    result = report.json(save(whole[: len(whole) // 2]))
    assert 150 < result["models"][0]["requests"] < 300
    assert "cut short" in result["warnings"][0]
    assert "cut short" in report.error(save(whole[:12]))


def test_lines_of_a_newer_version_are_named_and_left_out(traffic, report, save):
    traffic.serve(predict=1)
    newer = save(traffic.json.read_text().replace('"stepwatch":1', '"stepwatch":2'))
    assert "version 2, and this release reads version 1. Upgrade" in report.error(newer)
    result = report.json(newer, traffic.json)
    assert result["models"][0]["requests"] == 1
    assert "1 JSON line of version 2" in result["warnings"][0]


def test_a_latency_line_that_lost_its_start_is_reported(report, save):
    line = KSERVE.format("id")
    assert report.json(save(line + line[20:]))["lines"]["unreadable"] == 1


def test_a_directory_stands_for_its_logs(traffic, report, tmp_path):
    traffic.serve(predict=1)
    line, folder = traffic.json.read_bytes(), tmp_path / "logs"
    (folder / "old.log").mkdir(parents=True)
    logs = ["a.jsonl", "a.jsonl.1", "B.LOG", "c.log-20260105", "c.05-Jan.log.gz", "c.log.2.gz"]
    for name in [*logs, "notes.txt", ".a.log", "a.log.lock", "old.log/d.log"]:
        (folder / name).write_bytes(gzip.compress(line) if name.endswith("gz") else line)
    (folder / "access.log").write_text("GET /")
    result = report.json(folder, folder / "a.jsonl")
    assert (result["models"][0]["requests"], result["warnings"]) == (len(logs), [])


def test_sources_with_nothing_to_report(traffic, report, save, tmp_path):
    assert "empty" in report.error(save(""))
    assert "no known format in the 2 lines" in report.error(save("a\nb\n"))
    utf16 = KSERVE.format("id").encode("utf-16")
    assert "is in UTF-16" in report.error(save(utf16))
    assert "is in UTF-16" in report.error(save(gzip.compress(utf16)))
    assert "no finished inference request" in report.error(traffic.scrape)
    for source in (save(""), save("a\n", "other"), traffic.scrape):
        assert "`stepwatch run main:app`" in report.error(source)
    assert "No such file" in report.error(tmp_path / "missing")
    assert "has no .log, .jsonl or .ndjson file" in report.error(tmp_path)
    assert "starts with http://" in report.error("localhost:8000/metrics")
    traffic.serve(predict=1)
    empty = save("")
    assert report.json(traffic.json, empty)["warnings"] == [f"{empty} holds no requests."]


def test_carriage_returns_in_a_scrapes_labels_and_at_the_ends_of_its_lines(traffic, report, save):
    traffic.serve("a\rb", predict=10)
    lines = traffic.scrape.read_bytes().split(b"\n")
    samples = [each for each in lines if not each.startswith(b"#")]
    assert report.model(save(b"\r".join(samples))) == report.model(traffic.scrape)
