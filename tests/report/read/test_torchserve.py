"""TorchServe's scrape, its two metrics logs, and its console log."""

import asyncio
import re

import httpx
import pytest
from pytest import approx  # noqa: PT013
from starlette.applications import Starlette

from stepwatch import instrument
from stepwatch.testing import capture
from stepwatch.torchserve import TorchServeExporter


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
        slow = 300 * (at % 200 == 10)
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
    frontend, handler = torchserve_logs(600)
    model = report.model(save(frontend, "a"), save(handler, "b"))
    assert (model["model_version"], model["requests"], model["errors"]) == ("default", 600, 0)
    times = {"(queue)": 50, "preprocess": 13, "inference": 30, "(outside steps)": 10}
    assert model["shares"] == approx({name: ms / 103 for name, ms in times.items()})
    assert model["tail"]["cause"] == "preprocess"
    assert [each["request_id"] for each in model["slowest"][:2]] == ["id-10", "id-11"]


def test_stock_logs_show_the_handlers_time(report, save, recorded):
    frontend, handler = torchserve_logs(4)
    stock = "".join(line for line in handler.splitlines(True) if "ts_handler" not in line)
    model = report.model(save(frontend + stock))
    assert model["shares"] == approx(
        {"(queue)": 0.5, "(in the handler)": 0.41, "(outside steps)": 0.09}
    )
    # This handler overrides `handle`, so there is a PredictionTime and no HandlerTime.
    model = report.model(recorded / "ts_metrics.log", recorded / "model_metrics.log")
    assert model["shares"]["(in the handler)"] == approx(20.595 / 24.4518, rel=1e-4)
    assert model["bottleneck"]["kind"] == "handler"
    assert "profile: true" in model["bottleneck"]["sentence"]


def worker_output(line, metric_type="|#type:GAUGE"):
    """Return the worker's own print of a line of model_metrics.log, as the console shows it."""
    metric, ids = re.fullmatch(r".* - (.*)\|#hostname:h,requestID:(.*),timestamp:1", line).groups()
    return (
        "2026-01-05T09:30:01,042 [INFO ] W-9000-m_1.0-stdout org.pytorch.serve.wlm.WorkerLifeCycle"
        f" - result=[METRICS]{metric.replace('.ms:', '.Milliseconds:')}{metric_type}"
        f"|#hostname:h,1,{ids}, pattern=[METRICS]\n"
    )


def console_log(count):
    """Return the console log of a server whose metrics.yaml does not declare the steps."""
    frontend, handler = torchserve_logs(count)
    lines = [frontend.replace(" - ", " [INFO ] W-9000-m_1.0 TS_METRICS - ")]
    for line in handler.splitlines():
        lines.append(worker_output(line))
        if "ts_handler" not in line:
            lines.append(line.replace(" - ", " [INFO ] W-9000-stdout MODEL_METRICS - ") + "\n")
    return "".join(lines)


@pytest.mark.parametrize("metric_type", ["|#type:GAUGE", ""])  # Older releases print no type.
def test_the_workers_lines_alone_as_in_prometheus_mode(report, save, metric_type):
    lines = [worker_output(line, metric_type) for line in torchserve_logs(4)[1].splitlines()]
    path = save("".join(lines))
    model = report.model(path)
    assert (model["source"], model["requests"]) == ("[METRICS] lines", 4)
    assert model["parts"]["inference"]["mean_seconds"] == approx(0.03)
    assert report.json(path, "--request", "id-3")["requests"][0]["total_seconds"] == approx(0.042)


def test_a_request_counts_once_whichever_copies_of_its_lines_are_given(report, save, tmp_path):
    frontend, handler = torchserve_logs(4)
    console = save(console_log(4), "ts_log.log")
    files = save(frontend, "ts_metrics.log"), save(handler, "model_metrics.log")
    for sources in (files, [console], [console, files[0]], [console, files[1]], [tmp_path]):
        model = report.model(*sources)
        assert (model["requests"], model["errors"], model["total"]["count"]) == (4, 0, 4)
        assert model["shares"] == approx(
            {"(queue)": 0.5, "preprocess": 0.1, "inference": 0.3, "(outside steps)": 0.1}
        )
        assert not any("Left out" in note for note in model["notes"])
        assert len(report.json(*sources, "--request", "id-1")["requests"]) == 1


def test_a_console_log_that_covers_less_than_the_files_is_left_out(report, save):
    model = report.model(save(console_log(2), "console"), save("".join(torchserve_logs(8))))
    assert (model["source"], model["requests"]) == ("ts_metrics.log and model_metrics.log", 8)
    assert "Left out, so that none counts twice: 2 requests in the console log." in model["notes"]


@pytest.mark.parametrize("second_id", ["id-0", "null"])
def test_clients_may_choose_any_id_in_a_batch(report, save, second_id):
    model = report.model(save(torchserve_logs(2)[1].replace("id-1", second_id)))
    assert (model["requests"], model["parts"]["inference"]["mean_seconds"]) == (2, approx(0.03))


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


def test_ts_log_has_each_of_the_workers_lines_twice(report, save):
    lines = [worker_output(line) for line in torchserve_logs(4)[1].splitlines()]
    twice = [line for pair in zip(lines[::2], lines[1::2], strict=True) for line in pair * 2]
    model = report.model(save("".join(twice)))
    assert model["requests"] == 4
    assert model["parts"]["inference"]["mean_seconds"] == approx(0.03)


@pytest.mark.parametrize("same_id", [False, True])
def test_steps_may_follow_the_prediction_time_as_under_handler_app(report, save, same_id):
    log = torchserve_logs(4)[1]
    lines = (re.sub(r"id-\d", "id", log) if same_id else log).splitlines(True)
    reordered = [lines[at] for at in (3, 0, 1, 2, 7, 4, 5, 6)]
    model = report.model(save("".join(reordered)))
    assert model["requests"] == 4
    assert model["shares"] == approx(
        {"preprocess": 10 / 42, "inference": 30 / 42, "(outside steps)": 2 / 42}
    )


def scrape_with_steps(requests, host="h", **samples):
    """Each request takes 100 ms, and waits for 20 of them."""
    counters = {"inference_requests_total": 1, "inference_latency_microseconds": 1e5}
    counters["queue_latency_microseconds"] = 2e4
    labels = f'{{model_name="m",model_version="default",hostname="{host}",}}'
    lines = [f"ts_{name}{labels} {value * requests}\n" for name, value in counters.items()]
    labels = f'{{ModelName="m",Level="Model",Hostname="{host}",}}'
    return "".join(lines + [f"ts_handler_{name}{labels} {ms}\n" for name, ms in samples.items()])


def test_our_scrape_in_prometheus_mode_has_the_latest_steps(traffic, report, save, tmp_path):
    exporter = TorchServeExporter(mode="prometheus", log_dir=tmp_path / "logs")
    app = instrument(Starlette(), exporters=[exporter])

    async def scrape():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get("http://test/metrics")).text

    with capture(app, clock=traffic.clock):
        traffic.serve(preprocess=25, inference=500)
        traffic.serve(preprocess=20, inference=60)
    model = report.model(save(asyncio.run(scrape())))
    exporter.close()
    steps = [model["parts"][name] for name in ("preprocess", "inference")]
    assert [each["mean_seconds"] for each in steps] == approx([0.02, 0.06])
    assert model["shares"] == approx({"(in the worker)": 1})
    assert "latest call alone, in which inference took longest" in " ".join(model["notes"])


def test_empty_logs_point_to_the_scrape(report, save, tmp_path):
    save("", "ts_metrics.log")
    assert "http://127.0.0.1:8082/metrics" in report.error(tmp_path)


@pytest.mark.parametrize(("host", "requests", "seconds"), [("h", 20, 0.05), ("other", 40, 0.06)])
def test_a_steps_gauge_is_neither_subtracted_nor_added_up(report, save, host, requests, seconds):
    first, second = scrape_with_steps(10, inference=70), scrape_with_steps(30, host, inference=50)
    model = report.model(save(first, "first"), save(second))
    assert model["requests"] == requests
    assert model["parts"]["inference"]["mean_seconds"] == approx(seconds)


def test_steps_that_are_histograms_have_shares(report, save):
    batches_of_two = scrape_with_steps(10, inference_count=5, inference_sum=350)
    assert report.model(save(batches_of_two))["shares"] == approx(
        {"(queue)": 0.2, "inference": 0.7, "(outside steps)": 0.1}
    )
