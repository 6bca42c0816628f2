"""The example, under a real server and a real Prometheus."""

import pytest

from support import EXAMPLES, eventually, fetch, free_port, prometheus, uvicorn, whole_lines

pytestmark = pytest.mark.server


@pytest.fixture
def address():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def env(address, tmp_path):
    return {
        "TS_CONFIG_FILE": "torchserve_config.properties",
        "TS_METRICS_ADDRESS": address,
        "METRICS_LOCATION": str(tmp_path / "logs"),
    }


def test_the_example_logs_and_prometheus_scrapes_its_counters(address, env, tmp_path):
    with uvicorn("torchserve_app:app", cwd=EXAMPLES, env=env) as server:
        headers = {"x-request-id": "abc", "content-type": "text/plain"}
        reply = server.client.post("/predictions/sentiment", content="so good", headers=headers)
        assert reply.text == "positive"
        assert server.client.post("/predictions/other").status_code == 404
        with prometheus(tmp_path, address) as query:
            [series] = eventually(lambda: query("ts_inference_requests_total"))
            assert (series["metric"]["model_name"], series["value"][1]) == ("sentiment", "1")
            assert len(query('{hostname!=""}')) == 3
        assert "lifespan event" not in server.log

    load, *lines = (tmp_path / "logs/model_metrics.log").read_text().splitlines()
    assert " - ModelLoads.count:1.0|#ModelName:sentiment,Level:Model|" in load
    assert [line.split()[2].split(".")[0] for line in lines] == [
        *("TextSize", "Answers", "PredictionTime"),
        *("ts_handler_preprocess", "ts_handler_inference", "ts_handler_postprocess"),
        "HandlerTime",
    ]
    assert all("ModelName:sentiment," in line and ",requestID:abc," in line for line in lines)


def test_with_the_lifespan_off_the_first_request_starts_it_and_warns(address, env, tmp_path):
    with uvicorn("torchserve_app:app", "--lifespan", "off", cwd=EXAMPLES, env=env) as server:
        eventually(lambda: server.client.get("/ping").is_success)
        assert fetch(f"{address}/metrics").is_success
        log = tmp_path / "logs/ts_metrics.log"
        eventually(lambda: any("CPUUtilization" in line for line in whole_lines(log)))
        warning = "metrics_address was closed and no system metric was taken. Turn the server's"
        assert eventually(lambda: server.log.count(warning)) == 1
