"""The KServe example, in KServe's own server."""

import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support import EXAMPLES, ROOT, Scrape, eventually, free_port, require, serve

EXAMPLE = EXAMPLES / "kserve_model.py"
LAUNCHER = Path(__file__).with_name("kserve_on_loopback.py")
PREDICT = "/v1/models/doubler:predict"
INFER = "/inference.GRPCInferenceService/ModelInfer"
STEPS = ("preprocess", "predict", "postprocess")
GRPC_CLIENT = """
import sys, grpc, kserve
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

def request(model):
    return kserve.InferRequest(model, [kserve.InferInput("x", [1], "INT32", [21])]).to_grpc()

with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    infer = GRPCInferenceServiceStub(channel).ModelInfer
    for _ in range(3):
        reply, call = infer.with_call(request("doubler"), 30, wait_for_ready=True)
        assert kserve.InferResponse.from_grpc(reply).outputs[0].as_numpy() == [42]
        print(dict(call.trailing_metadata()).get("x-request-id"))
    assert infer.future(request("madeup"), 30).code() is grpc.StatusCode.NOT_FOUND
"""


@contextmanager
def kserve(python, folder, workers=1, script=EXAMPLE):
    """Yield the server and its gRPC address."""
    port = free_port()
    options = ("--http_port", "{port}", "--grpc_port", port, "--workers", workers)
    with serve(LAUNCHER, script, *options, program=python, cwd=folder, ready="/") as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        yield server, f"127.0.0.1:{port}"


def call_grpc(python, address):
    """Make three calls that succeed and one for a missing model. Returns the ids of the three."""
    command = [python, "-c", GRPC_CLIENT, address]
    return subprocess.check_output(command, text=True, timeout=90).split()


def predict(server, **options):
    reply = server.client.post(PREDICT, json={"instances": [21]}, **options)
    assert reply.json() == {"predictions": [42]}
    return reply


@pytest.mark.server
@pytest.mark.realtime
def test_one_worker_agrees_with_kserves_own_histograms(kserve_python, tmp_path):
    tensor = {"name": "x", "shape": [1], "datatype": "INT32", "data": [21]}
    with kserve(kserve_python, tmp_path) as (server, address):
        ids = [predict(server).headers["x-request-id"] for _ in range(10)]
        assert predict(server, headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
        second = server.client.post("/v2/models/doubler/infer", json={"inputs": [tensor]})
        assert second.json()["outputs"][0]["data"] == [42]
        assert server.client.post(PREDICT, json={"instances": [None]}).status_code == 500
        missing = server.client.post("/v1/models/madeup:predict", json={"instances": [1]})
        assert missing.status_code == 404
        ids += call_grpc(kserve_python, address)
        ours, theirs = server.scrape(), Scrape(server.client.get("/own-metrics").text)
        # KServe's own line has the id, also one that we made.
        assert all(f"kserve.trace requestId: {each}," in server.log for each in [*ids, "mine"])

    for step, count in zip(STEPS, (16, 16, 15), strict=True):
        name = f"request_{step}_seconds"
        for scrape in (ours, theirs):
            assert scrape.by(f"{name}_count", "model_name") == {"doubler": count}
        # Their timer runs around ours, so a sample of ours is never in a higher bucket.
        our_buckets, their_buckets = (each.by(f"{name}_bucket", "le") for each in (ours, theirs))
        assert our_buckets.keys() == their_buckets.keys()
        assert all(our_buckets[bound] >= their_buckets[bound] for bound in our_buckets)
        assert theirs.total(f"{name}_sum") >= ours.total(f"{name}_sum") > 0
    seconds = "request_predict_seconds_sum"
    assert ours.total(seconds) == pytest.approx(theirs.total(seconds), rel=0.2)

    assert max(Counter(re.findall(r"(?m)^# TYPE (\S+)", ours.text)).values()) == 1
    assert ours.series("python_info")
    assert "madeup" not in ours.text
    assert ours.by("stepwatch_step_errors_total", "error_type") == {"TypeError": 1}
    assert ours.by("stepwatch_request_duration_seconds_count", "route", model_name="doubler") == {
        "/v1/models/{model_name}:predict": 12,
        "/v2/models/{model_name}/infer": 1,
        INFER: 3,
    }
    calls = ours.by("stepwatch_request_duration_seconds_count", "status", route=INFER)
    assert calls == {"200": 3, "404": 1, "500": 0}
    assert ours.total("stepwatch_dropped_total") == 0
    lint = subprocess.run(
        [require("promtool"), "check", "metrics"], input=ours.text, capture_output=True, text=True
    )
    assert lint.returncode in (0, 3), lint.stderr  # 3 is for style: the legacy counters' names.


@pytest.mark.server
def test_several_workers_and_grpc_add_up(kserve_python, tmp_path):
    with kserve(kserve_python, tmp_path, workers=2) as (server, address):

        def served():
            """Send some requests. Returns how many each process has logged, once both have."""
            with ThreadPoolExecutor(6) as pool:
                list(pool.map(lambda _: predict(server), range(12)))
            by_process = Counter(re.findall(r"(\d+) kserve.trace requestId", server.log))
            return len(by_process) >= 2 and by_process

        total = eventually(served, 60).total() + len(call_grpc(kserve_python, address))
        for scrape in [server.scrape() for _ in range(10)]:
            for step in STEPS:
                assert scrape.by(f"request_{step}_seconds_count", "model_name") == {
                    "doubler": total
                }
            assert scrape.by("ts_inference_requests_total", "model_name") == {"doubler": total}
            assert scrape.total("stepwatch_dropped_total") == 0


@pytest.mark.server
def test_grpc_steps_are_recorded_without_the_interceptor(kserve_python, tmp_path):
    script = tmp_path / "plain.py"
    script.write_text(EXAMPLE.read_text().replace("grpc.aio.server = ", ""))
    with kserve(kserve_python, tmp_path, 2, script) as (server, address):
        calls = len(call_grpc(kserve_python, address))
        scrape = server.scrape()
    assert scrape.by("request_predict_seconds_count", "model_name") == {"doubler": calls}
    assert scrape.total("ts_inference_requests_total") == 0


@pytest.mark.server
def test_kserves_endpoint_is_not_replaced_unasked(kserve_python, tmp_path):
    script = tmp_path / "unasked.py"
    script.write_text(EXAMPLE.read_text().replace(', metrics_path="/metrics"', ""))
    command = [kserve_python, LAUNCHER, script, "--http_port", "0", "--enable_grpc", "false"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert "The app has its own /metrics" in result.stderr


@pytest.mark.parametrize("example", ["kserve_model.py", "litserve_api.py"])
def test_the_page_shows_the_example(example):
    code = (EXAMPLES / example).read_text().split('"""\n\n', 1)[1]
    assert f"```python\n{code}```" in (ROOT / "docs" / "model-servers.md").read_text()
