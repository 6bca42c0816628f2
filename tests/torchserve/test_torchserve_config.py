"""config.properties, metrics.yaml and the variables, as people write them."""

import os
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from stepwatch import configure, get_recorder, instrument
from stepwatch.exporters import PrometheusExporter
from stepwatch.torchserve import TorchServeExporter
from stepwatch.torchserve._catalog import Declaration
from support import answer, call, fetch, free_port, require

PROPERTIES = r"""metrics_mode=legacy
! Stores and models are no concern of ours.
model_store=C:\users\$$NOT_SET$$
inference_address=https\://0.0.0.0\:8443
models={\
  "a": {"1": {"minWorkers": 1}},\
  "metrics_mode": "log"\
}
metrics_address : http\://127.0.0.1\:9
model_metrics_auto_detect true
metric_time_interval=1
metric_time_interval=5
metrics_config=metrics.yaml
"""
YAML = """dimensions:
  - &level "Level"
mode: prometheus
ts_metrics:
  gauge:
    - name: CPUUtilization
      unit: Percent
model_metrics:
  histogram:
  counter:
    - &rows
      name: Rows
      unit: count
      dimensions: [*level, No]
    - <<: *rows
      name: Columns
"""
KEYS = (
    "ts_metrics model_metrics gauge counter name unit dimensions metrics_mode legacy true".split()
)


def other_case(text):
    for key in KEYS:
        text = text.replace(key, key.upper())
    return text


SAVED = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").replace("\\  ", "\\").encode(),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "other case": lambda text: other_case(text).encode(),
}


def from_text(text):
    Path("my.properties").write_text(text)
    return TorchServeExporter.from_properties("my.properties")


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_read_the_same_however_they_are_saved(save, caplog):
    Path("config.properties").write_bytes(save(PROPERTIES))
    Path("metrics.yaml").write_bytes(save(YAML))
    made = TorchServeExporter.from_properties()
    assert (made._mode, made._auto_detect, made._interval) == ("legacy", True, 5)
    assert made._address == "http://127.0.0.1:9"
    assert [*made._catalog.frontend.values(), *made._catalog.model.values()] == [
        Declaration("CPUUtilization", "gauge", "Percent", ("Level", "Hostname")),
        Declaration("Rows", "counter", "count", ("Level", "No", "Hostname")),
        Declaration("Columns", "counter", "count", ("Level", "No", "Hostname")),
    ]
    assert not caplog.messages


def test_defaults_and_construction_opens_nothing():
    made = TorchServeExporter.from_properties()
    assert (made._mode, made._auto_detect, made._interval) == ("log", False, 60)
    assert made._address == "http://127.0.0.1:8082"
    assert from_text("metrics_address=http://localhost")._address == "http://localhost:8082"
    instrument(answer, exporters=[TorchServeExporter()])
    assert os.listdir() == ["my.properties"]


def test_variables_need_enable_envvars_config_only_with_a_file(monkeypatch, caplog):
    monkeypatch.setenv("TS_METRICS_MODE", " Prometheus")
    assert TorchServeExporter.from_properties()._mode == "prometheus"
    assert TorchServeExporter()._mode == "prometheus"
    assert TorchServeExporter(mode="legacy")._mode == "legacy"
    assert from_text("metrics_mode=legacy\nenable_envvars_config=true")._mode == "prometheus"
    assert not caplog.messages
    assert from_text("metrics_mode=legacy")._mode == "legacy"
    assert caplog.messages == [
        "TS_METRICS_MODE is ignored, because my.properties does not set enable_envvars_config=true."
    ]


def test_what_is_read_even_without_enable_envvars_config(monkeypatch, tmp_path):
    Path("config.properties").write_text("metrics_mode=prometheus")
    Path("other.properties").write_text("metrics_mode=$$MODE$$")
    monkeypatch.setenv("TS_CONFIG_FILE", "other.properties")
    monkeypatch.setenv("MODE", "legacy")
    monkeypatch.setenv("METRICS_LOCATION", "elsewhere")
    made = TorchServeExporter.from_properties()
    assert (made._mode, made._log_dir) == ("legacy", tmp_path / "elsewhere")
    assert TorchServeExporter.from_properties("config.properties")._mode == "prometheus"


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("metrics_format=Prometheus", "legacy"),
        ("metrics_format=prometheus\nmetrics_mode=log", "log"),
        ("metrics_format=other", "log"),
    ],
)
def test_the_deprecated_key(text, mode, caplog):
    assert from_text(text)._mode == mode
    [warning] = caplog.messages
    assert "line 1: metrics_format is deprecated in favour of metrics_mode" in warning


def test_the_deprecated_variable(monkeypatch, caplog):
    monkeypatch.setenv("TS_METRICS_FORMAT", "prometheus")
    assert TorchServeExporter.from_properties()._mode == "legacy"
    assert caplog.messages[0].startswith("TS_METRICS_FORMAT is deprecated")
    assert from_text("")._mode == "log"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model_metrics_auto_detect=yes", "'yes', which counts as false"),
        ("metrics_time_interval=5", "Did you mean metric_time_interval?"),
        ("TS_METRICS_MODE=legacy", "Did you mean metrics_mode?"),
        ("system_metrics_cmd=collect.py", "is not run"),
        ("model_metrics:\n  gauge: []", "looks like metrics.yaml"),
    ],
)
def test_what_has_no_effect_gets_a_warning(text, words, caplog):
    made = from_text(text)
    assert (made._mode, made._auto_detect, made._interval) == ("log", False, 60)
    [warning] = caplog.messages
    assert words in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a=\\\n b\nmetrics_mode=logs", r"my.properties, line 3: metrics_mode is 'logs', an unk"),
        ("metric_time_interval=0.5", r"line 1: metric_time_interval is '0.5'. Write whole seconds"),
        ("metrics_config=$$NOT_SET$$", r"line 1: metrics_config uses the variable 'NOT_SET'"),
        ("metrics_address=https://127.0.0.1", r"line 1: metrics_address is https, which needs cer"),
        ("metrics_config=gone.yaml", r"metrics_config: cannot read 'gone.yaml': No such file"),
        ("metrics_mode=log".encode("utf-16-le").decode(), r"my.properties is UTF-16"),
        pytest.param("#" * 2**21, r"over the limit of 1 MB", id="large"),
    ],
)
def test_bad_properties(text, message):
    with pytest.raises(ValueError, match=message):
        from_text(text)


def entries(text):
    return f"model_metrics:\n  counter:\n    - {text}\n"


BAD_YAML = {
    "": "it is empty",
    "model_metrics:\n": "line 1, column 1: it declares nothing",
    "model_metrics:\n\tcounter: []": "line 2, column 1: not valid YAML: found character",
    entries("{name: A, unit: x, dimensions: [*level]}"): "line 3, .* undefined alias 'level'",
    entries("{name: A, dimensions: []}"): "line 3, column 7: this metric has no unit",
    entries("{name: A, unit: x}"): "line 3, .* has no dimensions",
    entries("{name: '', unit: x, dimensions: []}"): "line 3, column 14: name must be text",
    entries("{name: A, unit: x, dimensions: Level}"): "line 3, .* dimensions must be a list",
    entries("{name: A, unit: x, dimensions: [Hostname]}"): "line 3, .* gets Hostname anyway",
    entries("{name: A, unit: x, buckets: [1]}"): "line 3, .* unknown key 'buckets'",
    entries("A"): "line 3, .* expected a map",
    entries("{name: a-b, unit: x, dimensions: []}"): "line 3, .* Prometheus cannot take 'a-b'",
    entries("&a {name: A, unit: x, dimensions: []}\n    - *a"): "another metric has its name",
    "model_metrics:\n  summary: []": "line 2, column 3: unknown key 'summary'",
    "model_metrics:\n  gauge: []\n  gauge: []": "line 3, column 3: gauge is here twice",
    "model_metrics: &a {<<: *a}": "nested too deeply",
    "- " * 5000: "nested too deeply",
    "# caf\xe9\n": "at offset 5. Save it as UTF-8",
}


@pytest.mark.parametrize(("text", "message"), BAD_YAML.items(), ids=BAD_YAML.values())
def test_bad_yaml_names_the_file_the_place_and_the_cause(text, message):
    Path("bad.yaml").write_text(text, "latin-1")
    with pytest.raises(ValueError, match=rf"metrics_config: bad\.yaml.*{message}"):
        TorchServeExporter(mode="prometheus", metrics_config="bad.yaml")


def test_a_misspelled_frontend_metric_gets_a_warning(caplog):
    listed = "{name: Requests2xx, unit: Count}, {name: WorkerLoadTime, unit: ms}"
    Path("m.yaml").write_text(f"ts_metrics: {{counter: [{listed}]}}")
    TorchServeExporter(metrics_config="m.yaml")
    assert caplog.messages == ["m.yaml: nothing emits 'Requests2xx'. Did you mean Requests2XX?"]


def test_repeated_aliases_are_read_once_and_the_last_duplicate_wins_in_a_log():
    nested = [f"&m{n + 1} {{<<: [{', '.join([f'*m{n}'] * 9)}]}}" for n in range(30)]
    listed = ["&m0 {name: A, unit: x, dimensions: []}", *nested, "{<<: *m30, unit: y}"]
    Path("m.yaml").write_text(entries("\n    - ".join(listed)))
    assert TorchServeExporter(metrics_config="m.yaml")._catalog.model["A"].unit == "y"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "both"}, "^mode is 'both', an unknown mode. Use log, prometheus or legacy"),
        ({"mode": 1}, "mode must be"),
        ({"auto_detect": "false"}, "auto_detect must be True or False"),
        ({"metrics_config": {}}, "metrics_config must be a path"),
        ({"max_archives": 0}, "max_archives must be 1 or more"),
        ({"log_dir": "file/logs"}, "log_dir: cannot write to"),
    ],
)
def test_bad_options(options, message):
    Path("file").touch()
    with pytest.raises((ValueError, TypeError), match=message):
        TorchServeExporter(**options)


@pytest.mark.parametrize("module", ["yaml", "javaproperties", "psutil", "concurrent_log_handler"])
def test_a_missing_package_names_the_extra(module, monkeypatch):
    Path("metrics.yaml").write_text(YAML)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*pip install .\.\[torchserve\]"):
        from_text(PROPERTIES)


@pytest.mark.anyio
@pytest.mark.parametrize("enabled", [True, False])
async def test_it_serves_at_metrics_address_and_not_on_the_apps_port(rig, enabled):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    exporter = from_text(
        f"metrics_mode=legacy\nmetrics_address={url}\nenable_metrics_api={enabled}"
    )
    app = instrument(lambda scope, receive, send: answer(send), exporters=[exporter])
    with get_recorder(app):
        await call(app, "POST", "/predictions/m")
        assert (await call(app, "GET", "/metrics")).body == b"ok"
        if enabled:
            text = fetch(f"{url}/metrics").text
            assert 'ts_inference_requests_total{model_name="m",' in text
        else:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))  # It would raise, had we taken the port.
    assert "ts_inference" not in Path("logs/ts_metrics.log").read_text()


HTTPS = "metrics_mode=legacy\ncertificate_file=cert.pem\nprivate_key_file=key.pem\nmetrics_address="


@pytest.mark.server
def test_an_https_address_is_served_with_the_files_given():
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run([require("openssl"), *options.split()], check=True, capture_output=True)
    address = "127.0.0.1", free_port()
    url = "https://{}:{}".format(*address)
    trusting = ssl.create_default_context(cafile="cert.pem")
    trusting.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with (
        configure(exporters=[from_text(HTTPS + url)]),
        socket.create_connection(address),  # A client that never shakes hands holds up no other.
    ):
        with pytest.raises(httpx.TransportError):
            fetch(f"{url.replace('https', 'http')}/metrics")
        reply = fetch(f"{url}/metrics", verify=trusting)
    assert "# TYPE ts_inference_requests_total counter" in reply.text


def test_a_bad_certificate_fails_at_start_up():
    Path("cert.pem").write_text("not PEM")
    with pytest.raises(ValueError, match=r"cannot use certificate_file '.*cert\.pem'"):
        configure(exporters=[from_text(f"{HTTPS}https://127.0.0.1:{free_port()}")])


def test_an_ignored_mode_gets_one_warning_that_names_the_fix(monkeypatch, caplog):
    monkeypatch.setenv("TS_METRICS_MODE", "Prometheus")
    instrument(answer, exporters=[PrometheusExporter()])
    instrument(answer, recorder=configure(exporters=[TorchServeExporter()]))
    assert caplog.messages == []
    instrument(answer)
    instrument(answer)
    [warning] = caplog.messages
    assert "TS_METRICS_MODE='Prometheus' is ignored" in warning
    assert "exporters=[TorchServeExporter()]" in warning
