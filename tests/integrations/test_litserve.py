"""The LitServe example, and changed copies of it, in LitServe's own server."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support import EXAMPLES, eventually, serve

pytestmark = pytest.mark.server

STEPS = "stepwatch_step_duration_seconds_count"
REQUESTS = "stepwatch_request_duration_seconds_count"


@contextmanager
def litserve(python, folder, changes=None):
    source = (EXAMPLES / "litserve_api.py").read_text()
    for old, new in (changes or {}).items():
        assert old in source
        source = source.replace(old, new)
    (folder / "main.py").write_text(source)
    with serve("main.py", "{port}", program=python, cwd=folder, ready="/health") as server:
        eventually(lambda: server.client.get("/health").is_success, 60)
        yield server


def predict(server, count):
    with ThreadPoolExecutor(6) as pool:
        return list(
            pool.map(lambda n: server.client.post("/predict", json={"input": n}), range(count))
        )


@pytest.mark.parametrize(
    "changes",
    [None, {"server.run(": "server.run(api_server_worker_type='thread', "}],
    ids=["processes", "threads"],
)
def test_inference_workers_join_the_servers_totals(litserve_python, tmp_path, changes):
    with litserve(litserve_python, tmp_path, changes) as server:
        replies = predict(server, 30)
        bad = server.client.post("/predict", json={}, headers={"x-request-id": "mine"})
        eventually(lambda: server.scrape().total("ts_inference_requests_total") == 31)
        scrapes = [server.scrape() for _ in range(10)]

    assert [reply.json() for reply in replies] == [{"output": 2 * n} for n in range(30)]
    assert len({uuid.UUID(reply.headers["x-request-id"]) for reply in replies}) == 30
    assert (bad.status_code, bad.headers["x-request-id"]) == (500, "mine")
    for scrape in scrapes:
        steps = scrape.by(STEPS, "step", model_name="doubler")
        assert steps == {"decode_request": 31, "predict": 30, "encode_response": 30}
        assert scrape.total("request_preprocess_seconds_count") == 31
        assert scrape.total("request_predict_seconds_sum") > 30 * 0.03
        assert scrape.by("stepwatch_step_errors_total", "error_type") == {"KeyError": 1}
        outcomes = scrape.by(REQUESTS, "outcome", route="/predict", model_name="doubler")
        assert outcomes == {"ok": 30, "error": 1}
        assert scrape.total("stepwatch_dropped_total") == 0


def test_a_batch_is_one_run_of_predict(litserve_python, tmp_path):
    changes = {
        "Doubler()": "Doubler(max_batch_size=4, batch_timeout=0.2)",
        "return 2 * number": "return [len(number)] * len(number)",
    }
    with litserve(litserve_python, tmp_path, changes) as server:
        sizes = [reply.json()["output"] for reply in predict(server, 12)]
        steps = server.scrape().by(STEPS, "step")
    batches = round(sum(1 / size for size in sizes))
    assert batches < 12
    assert steps == {"decode_request": 12, "predict": batches, "encode_response": 12}


def test_a_streaming_handler_is_timed(litserve_python, tmp_path):
    changes = {
        "Doubler()": "Doubler(stream=True)",
        "return 2 * number": "yield from range(3)",
        'return {"output": output}': "yield from map(str, output)",
    }
    with litserve(litserve_python, tmp_path, changes) as server:
        assert {"".join(filter(str.isdigit, reply.text)) for reply in predict(server, 4)} == {"012"}
        eventually(lambda: server.scrape().total("ts_inference_requests_total") == 4)
        scrape = server.scrape()
    assert scrape.by(STEPS, "step") == {"decode_request": 4, "predict": 4, "encode_response": 4}
    assert scrape.total("stepwatch_time_to_first_chunk_seconds_count") == 4


def test_without_configure_the_workers_say_that_they_record_nothing(litserve_python, tmp_path):
    with litserve(litserve_python, tmp_path, {"configure(**OPTIONS)": "pass"}) as server:
        assert predict(server, 1)[0].is_success
        assert server.scrape().total(STEPS) == 0
        eventually(lambda: "until it calls instrument() or configure()" in server.log)
