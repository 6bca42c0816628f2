"""Text that clients choose comes back from the report unchanged, and never counts as a record."""

import json
import random
from collections import Counter

import pytest
from pytest import approx  # noqa: PT013

from stepwatch import request
from stepwatch.torchserve import TorchServeExporter

KSERVE_LINE = "requestId: x, preprocess_ms: 1, explain_ms: 0, predict_ms: 99999, postprocess_ms: 0"
TORCHSERVE_LINE = " PredictionTime.ms:9.0|#ModelName:x|#hostname:h,requestID:a,timestamp:1"
IMITATIONS = [
    KSERVE_LINE,
    TORCHSERVE_LINE,
    json.dumps({"message": KSERVE_LINE}),
    '{"stepwatch": 2}',
    'request_predict_seconds_count{model_name="x"} 9',
    '",le="1"} 5',
    ", total_ms: 1",
    ", preprocess_ms: 1",
    "[METRICS]",
    "(queue)",
    "(outside steps)",
    "total",
    "queue",
    "null",
    "%41",
    "%2C",
    "step_total",
]
FRAGMENTS = [*IMITATIONS, *" \t\r\n\0\x1b\x1c\x85\xa0\u2028\ufeff\"'\\,:=|#{}%é😀a", "\\n", "\r\n"]


def random_texts(seed, count):
    """Return each fragment alone, and `count` texts that join a few of them."""
    choose = random.Random(seed)
    texts = ["".join(choose.choices(FRAGMENTS, k=choose.randint(2, 5))) for _ in range(count)]
    return list(dict.fromkeys(text[:200] for text in [*FRAGMENTS, *texts]))


def check_models(result, models):
    """Each model must be there with its one request of 10 ms, and nothing else may be."""
    found = Counter((each["model_name"], each["model_version"]) for each in result["models"])
    assert (found, result["warnings"]) == (Counter(models), [])
    for each in result["models"]:
        assert (each["requests"], each["total"]["mean_seconds"]) == (1, approx(0.01))


@pytest.mark.parametrize("seed", range(3))
def test_any_label_value_survives_the_scrape_and_each_log(traffic, report, seed):
    names = random_texts(seed, 60)
    versions, steps = (random.Random(seed + n).sample(names, len(names)) for n in (1, 2))
    for name, version, step_name in zip(names, versions, steps, strict=True):
        with request(model_name=name, model_version=version):
            traffic.steps(**{step_name: 7})
            traffic.spend(3)
    for source in (traffic.scrape, traffic.latency, traffic.json):
        result = report.json(source)
        check_models(result, zip(names, versions, strict=True))
        shares = {
            (model["model_name"], part["name"]): part["share"]
            for model in result["models"]
            for part in model["parts"]
            if part["kind"] == "step"
        }
        assert shares == approx(dict.fromkeys(zip(names, steps, strict=True), 0.7))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mode", ["log", "prometheus"])
def test_any_label_value_survives_torchserves_formats(traffic, report, save, tmp_path, mode, seed):
    exporter = TorchServeExporter(mode=mode, auto_detect=True, log_dir=tmp_path / "logs")
    traffic.start(exporter)
    names = random_texts(seed, 60)
    models = list(zip(names, reversed(names), strict=True))
    for name, version in models:
        with request(model_name=name, model_version=version):
            traffic.steps(inference=10)
    exporter.close()
    if mode == "log":
        result = report.json(tmp_path / "logs")
        assert {each["bottleneck"]["name"] for each in result["models"]} == {"inference"}
    else:
        lines = traffic.scrape.read_bytes().split(b"\n")
        result = report.json(save(b"\n".join(x for x in lines if x.startswith(b"ts_"))))
    check_models(result, models)


@pytest.mark.parametrize("source", ["json", "latency", "logs"])
def test_any_request_id_that_a_client_can_send_survives(traffic, report, tmp_path, source):
    exporter = TorchServeExporter(mode="log", log_dir=tmp_path / "logs")
    traffic.start(exporter)
    choose = random.Random(0)
    ids = ["null", *("".join(choose.choices("aZ0-_.:=+/@;#", k=9)) for _ in range(9))]
    for request_id in ids:
        with request(id=request_id, model_name="m"):
            traffic.steps(predict=125)
    exporter.close()
    assert [each["request_id"] for each in report.model(tmp_path / source)["slowest"]] == ids


def test_the_apps_own_metrics_are_not_searched_for_records(traffic, report, save):
    traffic.serve(predict=10)
    lines = [f"# HELP prompts_total {KSERVE_LINE}\n"]
    for text in random_texts(0, 100):
        value = text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
        lines += [f'prompts_total{{text="{value}"}} 1\n', f'{{"app.prompts",text="{value}"}} 1\n']
    check_models(report.json(save(traffic.scrape.read_text() + "".join(lines))), [("m", "1")])


def test_values_in_the_apps_own_log_lines_are_not_records(traffic, report, save):
    traffic.serve(predict=10)
    good = traffic.json.read_text()
    lines = [good, 'INFO the prompt was {"stepwatch": 2}\n']
    for text in [*IMITATIONS, good.strip(), traffic.latency.read_text().strip()]:
        lines += [
            f"INFO prompt={text.strip()}\n",
            f"INFO user=a prompt={json.dumps('say ' + text)} tokens=3\n",
            f"INFO prompt={'say ' + text!r}\n",
            f"INFO { ({'prompt': text}) }\n",
            json.dumps({"level": "info", "prompt": text}) + "\n",
        ]
    check_models(report.json(save("".join(lines))), [("m", "1")])
