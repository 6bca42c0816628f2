"""TorchServe's logs without latency metrics: before release 0.8, and in other modes than `log`."""

import pytest
from pytest import approx  # noqa: PT013

from stepwatch._cli import main

HOST = "|#Level:Host|#hostname:h,timestamp:null"  # As release 0.4 writes it.


def served(queue_ms, model="my_net", minute=0):
    """Return a request's lines as (time, thread, logger, message). The handler takes 90 ms."""
    time, thread = f"2021-08-10 09:{minute:02}:22,904", f"W-9000-{model}_1.0"
    end = f"|#ModelName:{model},Level:Model|#hostname:h,requestID:id-{queue_ms},timestamp:1"
    job = f"Waiting time ns: {queue_ms}000000, Backend time ns: 100000000"
    return [
        (time, f"{thread}-stdout", "MODEL_METRICS", f"HandlerTime.Milliseconds:90.0{end}"),
        (time, f"{thread}-stdout", "MODEL_METRICS", f"PredictionTime.Milliseconds:90.0{end}"),
        (time, thread, "TS_METRICS", f"Requests2XX.Count:1{HOST}"),
        (time, thread, "org.pytorch.serve.job.Job", job),
        (time, thread, "TS_METRICS", f"QueueTime.ms:{queue_ms}{HOST}"),
        (time, thread, "TS_METRICS", f"WorkerThreadTime.ms:10{HOST}"),
    ]


def failed():
    time, thread, logger, _ = served(1)[3]
    return [(time, thread, logger, "Waiting time ns: 115696, Inference time ns: 168606560")]


def console(lines, job_copies=1):
    """Return the console log. ts_log.log has each job line twice, and the level INFO has none."""
    return "".join(
        f"{time} [INFO ] {thread} {logger} - {message}\n" * (job_copies if "." in logger else 1)
        for time, thread, logger, message in lines
    )


def metrics_file(lines, wanted):
    return "".join(f"{time} - {text}\n" for time, _, logger, text in lines if logger == wanted)


@pytest.fixture
def metrics_files(save):
    return lambda lines: [
        save(metrics_file(lines, logger), f"{logger.lower()}.log")
        for logger in ("TS_METRICS", "MODEL_METRICS")
    ]


TWO = served(200) + served(400, minute=1)


@pytest.mark.parametrize("job_copies", [1, 2])
def test_job_lines_give_each_requests_queue_and_latency(report, save, job_copies):
    path = save(console(TWO + failed(), job_copies))
    model = report.model(path)
    assert (model["model_name"], model["model_version"]) == ("my_net", "1.0")
    assert (model["requests"], model["errors"]) == (3, 1)
    assert model["total"]["p99_seconds"] == approx(0.5)
    assert model["shares"] == approx(
        {"(queue)": 0.75, "(in the handler)": 0.225, "(outside steps)": 0.025}
    )
    assert report.json(path)["warnings"] == []


def test_a_request_counts_once_in_the_whole_directory(report, save, metrics_files, tmp_path):
    metrics_files(TWO)
    path = save(console(TWO, job_copies=2), "ts_log.log")
    assert report.model(tmp_path) == report.model(path)


def test_queue_time_is_added_to_the_handlers_mean(report, save, metrics_files):
    for sources in (metrics_files(TWO), [save(console(TWO, job_copies=0))]):
        model = report.model(*sources)
        assert (model["model_name"], model["requests"], model["errors"]) == ("my_net", 2, None)
        total = model["total"]
        assert (total["mean_seconds"], total["p50_seconds"]) == (approx(0.39), None)
        assert model["shares"] == approx({"(queue)": 300 / 390, "(in the handler)": 90 / 390})
        assert model["parts"]["(queue)"]["p99_seconds"] == approx(0.4)


@pytest.mark.parametrize("job_copies", [0, 1])
def test_the_threads_name_tells_whose_queue_it_is(report, save, metrics_files, job_copies):
    lines = served(200, "a") + served(400, "b")
    models = report.json(save(console(lines, job_copies)), *metrics_files(lines))["models"]
    queues = {each["model_name"]: each["parts"][0]["mean_seconds"] for each in models}
    assert queues == approx({"a": 0.2, "b": 0.4})


def test_the_metrics_files_do_not_tell_whose_queue_it_is(report, metrics_files):
    queue, *handlers = report.json(*metrics_files(served(200, "a") + served(400, "b")))["models"]
    assert (queue["model_name"], queue["total"]) == (None, None)
    assert [(each["mean_seconds"], each["share"]) for each in queue["parts"]] == [
        (approx(0.3), None)
    ]
    assert [each["model_name"] for each in handlers] == ["a", "b"]
    assert all("leave out TorchServe's queue" in " ".join(each["notes"]) for each in handlers)


@pytest.mark.parametrize("job_copies", [0, 1])
def test_a_period(report, save, job_copies):
    model = report.model(save(console(TWO, job_copies)), "--since", "2021-08-10 09:01")
    assert (model["requests"], model["parts"]["(queue)"]["mean_seconds"]) == (1, approx(0.4))


def test_two_logs_of_queue_times_can_be_compared(save, capsys):
    before, after = (
        save(console([line for n in range(100) for line in served(ms + n)], 0), str(ms))
        for ms in (100, 1000)
    )
    assert main(["compare", str(before), str(after)]) == 0
    assert "from 240 ms to 1.14 s" in " ".join(capsys.readouterr().out.split())
