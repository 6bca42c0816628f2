"""The Ray Serve, BentoML and MLServer examples, and changed copies that show their limits."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support import Scrape, eventually

pytestmark = pytest.mark.server

STEPS = "stepwatch_step_duration_seconds_count"
REQUESTS = "stepwatch_request_duration_seconds_count"
WITH_A_LOG = {' name="doubler"': ' log_file="requests.jsonl", name="doubler"'}

START_RAY = """
import sys, ray
from ray import serve
ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=100 * 2**20)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
import main
serve.run(main.app, blocking=True)
"""


def predict(server, count=30, path="/predict", body=lambda number: {"input": number}):
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(lambda n: server.client.post(path, json=body(n)), range(count)))


def scrapes(server, requests, path="/metrics"):
    """Wait until this many requests are counted. Return enough scrapes to meet each worker."""

    def scrape():
        return Scrape(server.client.get(path).raise_for_status().text)

    eventually(lambda: scrape().total("ts_inference_requests_total") >= requests)
    return [scrape() for _ in range(10)]


def assert_logged_as_seen(lines, replies, *, workers):
    """Each reply has one line, with its step, and no longer a time than the client measured."""
    by_id = {line["request_id"]: line for line in lines}
    assert len(by_id) == len(lines) == len(replies)
    for reply in replies:
        line = by_id[reply.headers.get_list("x-request-id")[0]]
        [step] = line["steps"]
        assert step["name"] == "predict"
        assert 0.029 < step["duration_seconds"] < line["total_seconds"]
        assert step["duration_seconds"] < reply.elapsed.total_seconds()
    assert len({line["worker"] for line in lines}) == workers


@pytest.fixture
def ray(recipe, home):
    @contextmanager
    def start(changes):
        # Without this file, Ray asks cloud metadata servers where it is, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        (home / "start.py").write_text(START_RAY)
        env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DEDUP_LOGS": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it keeps Ray on 127.0.0.1.
        }
        command = "ray", "ray_serve_app.py", "start.py", "{port}"
        with recipe(*command, changes=changes, env=env, ready="/-/healthz") as server:
            eventually(lambda: "is ready at" in server.log, 90)
            yield server

    return start


def test_rays_replicas_add_up(ray, logged):
    with ray(WITH_A_LOG) as server:
        replies = predict(server)
        for scrape in scrapes(server, 30):
            assert scrape.total(REQUESTS, route="/predict", model_name="doubler") == 30
            assert scrape.by(STEPS, "step") == {"predict": 30}
        assert_logged_as_seen(logged(30), replies, workers=2)
        first, second = replies[0].headers.get_list("x-request-id")
        assert first == second
        eventually(lambda: f"{first} -- POST /predict" in server.log)
    assert [reply.json() for reply in replies] == [{"output": 2 * n} for n in range(30)]


def test_ray_with_a_batch_and_a_second_deployment(ray, logged):
    second = """
@serve.deployment(ray_actor_options={"runtime_env": shared})
class Second:
    def __init__(self):
        configure(name="doubler", model_name="second")

    @timed_step
    def work(self):
        pass


app = Doubler.bind(Second.bind())
"""
    methods = """
    def __init__(self, second):
        self.second = second

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.2)
    async def batched(self, numbers):
        with step("batch"):
            return [len(numbers)] * len(numbers)

    @api.post("/batched")
    async def respond_batched(self, body: dict[str, int]):
        await self.second.work.remote()
        with step("around"):
            return await self.batched(body["input"])

    @api.post("/predict")
"""
    changes = WITH_A_LOG | {
        "import instrument,": "import configure, instrument, step,",
        "app = Doubler.bind()": second,
        '    @api.post("/predict")\n': methods,
    }
    with ray(changes) as server:
        sizes = [reply.json() for reply in predict(server, path="/batched")]
        steps = scrapes(server, 30)[0].by(STEPS, "step")
        lines = logged(30)
    batches = round(sum(1 / size for size in sizes))
    assert batches < 30
    assert steps == {"work": 30, "around": 30, "batch": batches}
    names = [step["name"] for line in lines for step in line["steps"]]
    assert names.count("around") == 30
    assert set(names) <= {"around", "batch"}
    assert names.count("batch") <= 2  # In each replica's first request.


@pytest.fixture
def bento(recipe):
    def start(changes):
        command = "-m bentoml serve main:Doubler --host 127.0.0.1 --port {port}".split()
        env = {"BENTOML_DO_NOT_TRACK": "true"}
        return recipe(
            "bento", "bentoml_service.py", *command, changes=changes, env=env, ready="/readyz"
        )

    return start


def test_bentomls_workers_add_up(bento, logged):
    with bento(WITH_A_LOG) as server:
        eventually(lambda: server.log.count("Service Doubler initialized") == 2)
        replies = predict(server)
        for scrape in scrapes(server, 30, "/stepwatch/metrics"):
            assert scrape.total(REQUESTS, route="/predict", model_name="doubler") == 30
            assert scrape.by(STEPS, "step") == {"predict": 30}
        assert "bentoml_" not in scrape.text
        assert server.scrape().total("bentoml_service_request_total", endpoint="/predict") == 30
        assert "stepwatch_" not in server.scrape().text
        assert_logged_as_seen(logged(30), replies, workers=2)
    assert replies[0].headers["x-bentoml-request-id"] != replies[0].headers["x-request-id"]
    assert [reply.json() for reply in replies] == [{"output": 2 * n} for n in range(30)]


def test_bentoml_refuses_requests_before_they_are_counted(bento):
    with bento({"workers=2": 'workers=1, traffic={"max_concurrency": 1}'}) as server:
        statuses = [reply.status_code for reply in predict(server)]
        scrape = scrapes(server, statuses.count(200), "/stepwatch/metrics")[0]
    assert set(statuses) == {200, 429}
    assert scrape.total(REQUESTS, route="/predict") == statuses.count(200)


def test_a_bentoml_batch_is_one_run(bento, logged):
    changes = WITH_A_LOG | {
        "workers=2": "workers=1",
        "@bentoml.api": "@bentoml.api(batchable=True)",
        "input: int) -> dict": "input: list[int]) -> list[int]",
        '{"output": 2 * input}': "[len(input)] * len(input)",
        'model_name="doubler",': "schema=schema,",
        "Doubler.add_": "from stepwatch import DimensionSchema\n"
        'schema = DimensionSchema(model_name="doubler", model_routes=["/predict"])\nDoubler.add_',
    }
    with bento(changes) as server:
        sizes = [each.json()[0] for each in predict(server, 60, body=lambda n: {"input": [n]})]
        steps = scrapes(server, 60, "/stepwatch/metrics")[0].by(STEPS, "step")
        lines = logged(60)
    batches = round(sum(1 / size for size in sizes))
    assert batches < 60
    assert steps == {"predict": batches}
    assert sum(bool(line["steps"]) for line in lines) <= 1


@pytest.fixture
def mlserver(recipe):
    @contextmanager
    def start(changes):
        port = {"Settings(host": 'Settings(http_port=__import__("sys").argv[1], host'}
        command = "mlserver", "mlserver_model.py", "main.py", "{port}"
        with recipe(*command, changes=changes | port, ready="/v2/health/live") as server:
            eventually(lambda: server.client.get("/v2/models/doubler/ready").is_success, 60)
            yield server

    return start


def infer(server):
    def body(number):
        return {"inputs": [{"name": "x", "shape": [1], "datatype": "INT32", "data": [number]}]}

    replies = predict(server, path="/v2/models/doubler/infer", body=body)
    assert [reply.json()["outputs"][0]["data"] for reply in replies] == [[2 * n] for n in range(30)]
    return replies


def test_mlserver_in_one_process(mlserver, logged):
    grpc_call = """
import grpc
from mlserver.grpc import dataplane_pb2 as pb, dataplane_pb2_grpc as stubs
request = pb.ModelInferRequest(model_name="doubler")
request.inputs.add(name="x", shape=[1], datatype="INT32").contents.int_contents.append(1)
stubs.GRPCInferenceServiceStub(grpc.insecure_channel("127.0.0.1:8081")).ModelInfer(request)
"""
    with mlserver(WITH_A_LOG) as server:
        replies = infer(server)
        assert_logged_as_seen(logged(30), replies, workers=1)
        subprocess.run([server.process.args[0], "-c", grpc_call], check=True, timeout=60)
        scrape = scrapes(server, 30)[0]
    assert scrape.total(REQUESTS, method="POST", model_name="doubler") == 30
    assert scrape.by(STEPS, "model_name") == {"doubler": 30, "unknown": 1}
    assert scrape.total("model_infer_request_success_total") == 31
    assert replies[0].json()["id"] != replies[0].headers["x-request-id"]


def test_mlservers_workers_join_its_totals(mlserver, logged):
    load = """
    async def load(self):
        configure(name="doubler", model_name=self.name)
        return True

    @timed_step
"""
    changes = {
        "parallel_workers=0": "parallel_workers=2",
        "import instrument,": "import configure, instrument,",
        "_app, name=": '_app, log_file="requests.jsonl", name=',
        "    @timed_step\n": load,
    }
    with mlserver(changes) as server:
        infer(server)
        scrape = scrapes(server, 30)[0]
        assert [line["steps"] for line in logged(30)] == [[]] * 30
    assert scrape.total(REQUESTS, method="POST", model_name="doubler") == 30
    assert scrape.by(STEPS, "model_name") == {"doubler": 30}
