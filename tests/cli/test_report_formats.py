"""Each format, alone and mixed, as users really keep it."""

import gzip
import json
from urllib.parse import quote

import pytest
from pytest import approx  # noqa: PT013

from stepwatch import request
from stepwatch._cli import reader, sources, tally
from stepwatch.torchserve import TorchServeExporter

KSERVE = "kserve.trace requestId: {}, preprocess_ms: 1.0, explain_ms: 0, predict_ms: 9.0, postprocess_ms: 5e-05\n"  # noqa: E501


@pytest.fixture
def save(tmp_path):
    def save(content, name="saved"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_kserve_log(report, recorded):
    model = report.model(recorded / "kserve-trace.log")
    assert (model["model_name"], model["requests"], model["errors"]) == (None, 2, None)
    assert {name: part["count"] for name, part in model["parts"].items()} == {
        "preprocess": 2,
        "predict": 1,
        "explain": 1,
        "postprocess": 2,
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


def test_torchserve_scrape(report, recorded):
    first, second = report.json(recorded / "torchserve-metrics.txt")["models"]
    assert (first["model_version"], first["requests"], second["requests"]) == ("1.0", 1, 2)
    assert first["total"]["mean_seconds"] == approx(0.026054479)
    assert first["total"]["p50_seconds"] is None
    assert first["parts"][0]["share"] == approx(70.715 / 26054.479)


def test_torchserve_frontend_log(report, recorded):
    assert [
        (each["model_version"], each["requests"], each["errors"], each["total"]["mean_seconds"])
        for each in report.json(recorded / "ts_metrics.log")["models"]
    ] == [("1.0", 1, 0, approx(0.025070602)), ("default", 2, 1, approx(0.023832959))]


def test_a_handlers_own_timers_get_no_share(report, recorded):
    model = report.model(recorded / "model_metrics.log")
    assert model["total"]["mean_seconds"] == approx(0.020595)
    load = model["parts"]["LoadTime"]
    assert (load["mean_seconds"], load["share"]) == (2, None)


def torchserve_logs(count, prefix="2026-01-05T09:30:01,042 - "):
    """Batches of two: 50 ms in the queue, 40 in steps, and 10 elsewhere."""
    frontend, handler = [], []
    for at in range(0, count, 2):
        end = f"|#ModelName:m,Level:Model|#hostname:h,requestID:id-{at},id-{at + 1},timestamp:1\n"
        slow = 300 * (at == 10)
        handler += [
            f"{prefix}ts_handler_preprocess.Milliseconds:{10.0 + slow}{end}",
            f"{prefix}ts_handler_inference.Milliseconds:30.0{end}",
            f"{prefix}HandlerTime.ms:{41.0 + slow}{end}",
            f"{prefix}PredictionTime.ms:{42.0 + slow}{end}",
        ]
        end = "|#model_name:m,model_version:default|#hostname:h,timestamp:1\n"
        frontend += [f"{prefix}ts_inference_requests_total.Count:1.0{end}"] * 2
        frontend += [
            f"{prefix}ts_inference_latency_microseconds.Microseconds:{1 + slow / 100}E5{end}"
        ] * 2
        frontend += [f"{prefix}ts_queue_latency_microseconds.Microseconds:50000.0{end}"] * 2
    return "".join(frontend), "".join(handler)


def test_torchserves_two_logs_join(report, save):
    frontend, handler = torchserve_logs(200)
    model = report.model(save(frontend, "a"), save(handler, "b"))
    assert (model["model_version"], model["requests"], model["errors"]) == ("default", 200, 0)
    times = {"(queue)": 50, "preprocess": 13, "inference": 30, "(outside steps)": 10}
    assert model["shares"] == approx({name: ms / 103 for name, ms in times.items()})
    assert model["tail"]["cause"] == "preprocess"
    assert [each["request_id"] for each in model["slowest"][:2]] == ["id-10", "id-11"]


def test_torchserves_standard_output_has_both_logs_and_an_echo(report, save):
    echo = "W-9000 result=[METRICS]PredictionTime.Milliseconds:42.0|#ModelName:m,Level:Model|#type:GAUGE|#hostname:h,1,id-0\n"  # noqa: E501
    stdout = echo.join(torchserve_logs(4, "2026-01-05T09:30:01,042 [INFO ] W-9000 TS_METRICS - "))
    assert report.json(save(stdout, "a")) == report.json(save("\n".join(torchserve_logs(4))))


def test_torchserve_logs_of_different_traffic_stay_apart(report, save):
    both = report.json(save(torchserve_logs(20)[0] + torchserve_logs(4)[1]))["models"]
    assert {each["source"]: each["requests"] for each in both} == {
        "ts_metrics.log": 20,
        "model_metrics.log": 4,
    }


def test_our_torchserve_logs(traffic, report, tmp_path):
    exporter = TorchServeExporter(mode="log", auto_detect=True, log_dir=tmp_path / "logs")
    traffic.start(exporter)
    traffic.serve(preprocess=25, inference=75)
    exporter.close()
    logs = list((tmp_path / "logs").glob("*.log"))
    assert report.model(*logs)["shares"] == approx({"preprocess": 0.25, "inference": 0.75})
    assert report.model(*logs, traffic.json)["requests"] == 1


def test_a_request_in_several_formats_counts_once(traffic, report, save):
    for _ in range(3):
        traffic.serve(predict=10)
    kserve = save("".join(KSERVE.format(f"req-{at}") for at in (1, 2, 3)))
    model = report.model(kserve, traffic.latency, traffic.json, traffic.json)
    assert (model["source"], model["requests"]) == ("JSON lines", 3)
    assert model["notes"] == ["Left out, so that none counts twice: 3 requests in latency lines."]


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


@pytest.mark.parametrize("source", ["json", "latency", "scrape"])
def test_odd_names_come_back_as_they_were(traffic, report, source):
    name = 'a, b: "c"\\n\n{é}%41'
    traffic.serve(name, **{name: 1, "total": 1, "queue": 1})
    model = report.model(getattr(traffic, source))
    assert model["model_name"] == name
    assert {n for n, part in model["parts"].items() if part["kind"] == "step"} == {
        name,
        "total",
        "queue",
    }


def each_line(change):
    return lambda text: "".join(map(change, text.splitlines(keepends=True)))


def docker(line, size=16384):
    return "".join(
        json.dumps({"log": line[at : at + size], "stream": "stderr", "time": "2026"}) + "\n"
        for at in range(0, len(line), size)
    )


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "spaces": each_line(lambda line: f"  {line[:-1]} \t\n\n"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "other bytes": lambda text: b"\xff\xfe\x00 caf\xe9\n" + text.encode(),
}
LOGGED = {
    "kubectl": each_line(lambda line: f"[pod/m-7d/app] 2026-01-05T09:30:01.042Z {line}"),
    "colors": each_line(lambda line: f"\x1b[32mweb-1 | \x1b[0m{line[:-1]}\x1b[0m\n"),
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
    bad += [good[: len(good) // 2] + "\n", good[:-3] + "\n", "x" * (3 * sources.MAX_LINE) + "\n"]
    bad += ['{"stepwatch":1,"steps":' + "[" * 100_000 + "\n", '{"stepwatch":"1"}\n']
    result = report.json(path := save("".join([good, *bad, good])))
    assert result["lines"] == {"read": len(bad) + 2, "skipped": 0, "unreadable": len(bad)}
    assert result["warnings"] == [f"{len(bad)} lines could not be read, first line 2 of {path}."]
    assert result["models"] == report.json(save(good * 2, "clean"))["models"]


def test_no_change_to_a_line_crashes_any_output(traffic, report, save, recorded, tmp_path):
    with request(model_name="m"):
        traffic.steps(preprocess=1, predict=3)
    texts = [path.read_text() for path in (traffic.json, traffic.latency)] * 60
    texts += [path.read_text() for path in (traffic.scrape, *sorted(recorded.iterdir()))]
    pieces = ["", "0", "9e9", "-", "null", "true", '"', ",", "{}", ":", "nan", "inf", " ", "_sum"]
    lines = []
    for line in "".join(texts).splitlines() * 3:
        at, chance = traffic.chance.randrange(len(line) + 1), traffic.chance
        lines.append(line[:at] + chance.choice(pieces) + line[at + chance.randrange(6) :])
    path = save("\n".join(lines).replace('"stepwatch":1', '"stepwatch": 1'))
    assert "could not be read" in report.text(path, "--html", tmp_path / "page.html")
    assert not {"NaN", "Infinity"} & set(report.text("--json", path).replace(",", " ").split())


def test_a_gzip_file_that_is_cut_short_gives_what_it_has(traffic, report, save):
    for _ in range(500):
        traffic.serve(predict=traffic.chance.random())
    whole = gzip.compress(traffic.json.read_bytes())
    result = report.json(save(whole[: len(whole) // 2]))
    assert 150 < result["models"][0]["requests"] < 300
    assert "cut short" in result["warnings"][0]
    assert "cut short" in report.refusal(save(whole[:12]))


def test_a_newer_version_is_refused(traffic, report, save):
    traffic.serve(predict=1)
    newer = save(traffic.json.read_text().replace('"stepwatch":1', '"stepwatch":2'))
    assert "version 2, and this release reads version 1. Upgrade" in report.refusal(newer)


def test_names_past_the_limits_fold_and_totals_stay(report, save):
    def line(model, step):
        return KSERVE.format("id").rstrip() + (
            f", {quote(step)}_ms: 1.0, total_ms: 20.0, before_steps_ms: 0, queue_ms: 0, "
            f"model_name: {model}, model_version: 1, outcome: ok\n"
        )

    models = report.json(save("".join(line(f"m{at}", "s") for at in range(300))))["models"]
    assert len(models) == reader.MAX_MODELS + 1
    assert sum(each["requests"] for each in models) == 300
    model = report.model(save("".join(line("m", f"s{at}") for at in range(300))))
    assert sum(part["kind"] == "step" for part in model["parts"].values()) == tally.MAX_STEPS + 1
    assert sum(model["shares"].values()) == approx(1)


def test_sources_with_nothing_to_report(traffic, report, save, tmp_path):
    assert "empty" in report.refusal(save(""))
    assert "no known format in the 2 lines" in report.refusal(save("a\nb\n"))
    assert "UTF-8" in report.refusal(save(KSERVE.format("id").encode("utf-16")))
    assert "no finished inference request" in report.refusal(traffic.scrape)
    assert "No such file" in report.refusal(tmp_path / "missing")
    assert "Is a directory" in report.refusal(tmp_path)
    assert "starts with http://" in report.refusal("localhost:8000/metrics")
    traffic.serve(predict=1)
    empty = save("")
    assert report.json(traffic.json, empty)["warnings"] == [f"{empty} holds no requests."]
