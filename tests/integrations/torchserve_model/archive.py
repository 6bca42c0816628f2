"""An archive around handler.py, requests that exercise it, and what a server makes of them.

The integration tests and benchmarks/torchserve_comparison.py share it. The latter writes
recorded.json, which is what the real TorchServe made of the requests.
"""

import json
import re
import shutil
import warnings
from collections import Counter
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded.json")
MODEL = {
    "modelName": "doubler",
    "serializedFile": "model.pt",
    "handler": "handler.py",
    "modelVersion": "1.0",
    "configFile": "model-config.yaml",
}
MANIFEST = {"runtime": "python", "model": MODEL, "archiverVersion": "0.12.0"}


def unpack(folder, *, pause_seconds=0.0, **config):
    """Write the archive's files in `folder`. `config` goes into the model's YAML."""
    (folder / "MAR-INF").mkdir(parents=True)
    (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(MANIFEST))
    handler = {"profile": True, "pause_seconds": pause_seconds}
    (folder / "model-config.yaml").write_text(json.dumps({**config, "handler": handler}, indent=2))
    shutil.copy(Path(__file__).with_name("handler.py"), folder)
    import torch  # Only here, because each of pytest's workers imports this module.

    class Twice(torch.nn.Module):
        def forward(self, numbers):
            return 2 * numbers

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.script(Twice()).save(folder / "model.pt")
    return folder


def do(action, content_type=None, **request):
    headers = {"x-do": action} | ({"content-type": content_type} if content_type else {})
    return {"headers": headers, **request}


def _multipart(*parts):
    lines = [b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts]
    return b"".join(lines) + b"--b--\r\n"


_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
_PARTS = _multipart(
    (b'name="field"', "é".encode()),
    (b'name="typed"\r\nContent-Type: application/json', b"[1]"),
    (b'name="data"; filename="a.bin"', b"\x00\r\n\xff"),
    (b'name="text"; filename="a.txt"\r\nContent-Type: text/plain; charset=utf-8', b"words"),
    (b'name="json"; filename="a.json"\r\nContent-Type: application/json', b'{"a": 1}'),
)

# Arguments of `httpx.request`, by a name. The defaults are a POST to /predictions/doubler.
REQUESTS = {
    "json": {"json": {"x": 21}},
    "version": {"url": "/predictions/doubler/1.0", "json": {"x": 1}},
    "put": {"method": "PUT", "json": {"x": 2}},
    "get": do("echo", method="GET", url="/predictions/doubler?a=1"),
    "trailing slash": {"url": "/predictions/doubler/", "json": {"x": 1}},
    "longer path": {"url": "/predictions/doubler/1.0/more", "json": {"x": 1}},
    "explanation": {"url": "/explanations/doubler", "json": {"x": 3}},
    "explain header": {"headers": {"explain": "True"}, "json": {"x": 3}},
    "ping": {"method": "GET", "url": "/ping"},
    "other model": {"url": "/predictions/other"},
    "other version": {"url": "/predictions/doubler/9"},
    "other path": {"url": "/nothing"},
    "no content type": do("echo", content=b"\x00\xff"),
    "text": do("echo", "text/plain; charset=utf-8", content="é"),
    "text that is not UTF-8": do("echo", "text/plain", content=b"\xff"),
    "json with a charset": do("echo", "application/json; charset=utf-8", content="[1]"),
    "json in capitals": do("echo", "Application/JSON", content="[1]"),
    "broken json": do("echo", "application/json", content="{"),
    "form": do("echo", _FORM, content="a=1&b=%C3%A9+x&a=2&empty="),
    "form with no fields": do("echo", _FORM, content='{"x": 1}'),
    "empty form": do("echo", _FORM),
    "multipart": do("echo", _MULTIPART, content=_PARTS),
    "context": do("context"),
    "headers": {
        "headers": {"x-do": "headers", "Content-Type": "a/b", "ts_request_sequence_id": "7"}
    },
    "content type and header": do("csv"),
    "bytes": do("bytes"),
    "status": do("status"),
    "stream": do("stream"),
    "PredictionException": do("refuse", json={"code": 513}),
    "PredictionException 413": do("refuse", json={"code": 413}),
    "out of memory": do("memory"),
    "other exception": do("fail"),
    "unsupported output": do("object"),
    "largest body": do("bytes", content=b"x" * 6_553_500),
    "body too large": do("bytes", content=b"x" * 6_553_501),
}


def send(client, request):
    return client.request(**{"method": "POST", "url": "/predictions/doubler", **request})


def replies(client):
    """Return the status, the headers that the handler can set, and the body of each reply."""
    found = {}
    for name, request in REQUESTS.items():
        reply = send(client, request)
        headers = [reply.headers.get(each) for each in ("content-type", "x-rows")]
        found[name] = [reply.status_code, *headers, reply.content.decode("latin-1")]
    return found


def series(scrape):
    """Return a scrape's HELP and TYPE lines, and its samples without their values."""
    lines = re.sub(r'(?i)(hostname=)"[^"]*"', r'\1"h"', _without_port(scrape)).splitlines()
    return sorted(line if line.startswith("#") else line.rpartition(" ")[0] for line in lines)


def line_counts(log_dir):
    """Count each log's lines by name, unit and dimensions."""
    counts = Counter(
        f"{path.stem} {name} {dimensions}"
        for path in log_dir.glob("*_metrics.log")
        for name, dimensions in re.findall(
            r" - ([\w.]+):[^|]*\|#(.*?)\|", _without_port(path.read_text())
        )
    )
    # These depend on how long a server ran, and on how often it was pinged as it started.
    varying = re.compile(r"ts_metrics (Requests[25]XX|CPU|Memory|Disk)")
    return {key: "some" if varying.match(key) else counts[key] for key in sorted(counts)}


def _without_port(text):
    return re.sub(r"W-\d+-", "W-port-", text)


def with_our_differences(theirs):
    """Return what Stepwatch should give, from TorchServe's `replies`, `series` and `lines`.

    docs/reference/torchserve.md lists each of these differences.
    """
    answers, scraped, lines = dict(theirs["replies"]), list(theirs["series"]), dict(theirs["lines"])
    answers["other path"] = [
        *answers["other path"][:-1],
        answers["other path"][-1].replace(
            "Requested resource is not found, please refer to API document.",
            "There is no such route. Use /predictions/<model>, /explanations/<model> or /ping.",
        ),
    ]
    default = "model_name:doubler,model_version:default"
    changes = {
        # TorchServe refuses the body that is too large before it counts anything.
        f"ts_inference_requests_total.Count {default}": +1,
        "Requests4XX.Count Level:Host": +1,
        # The reply to which the handler gave the status 422 is not `ok`.
        f"ts_inference_latency_microseconds.Microseconds {default}": -1,
        f"ts_queue_latency_microseconds.Microseconds {default}": -1,
        "QueueTime.Milliseconds Level:Host": -1,
    }
    for key, change in changes.items():
        if f"ts_metrics {key}" in lines:
            lines[f"ts_metrics {key}"] += change
    # We also time the steps that have no `@timed`.
    model = "Milliseconds ModelName:doubler,Level:Model"
    inferences = [line for line in scraped if "ts_handler_inference" in line]
    for step, runs in {"postprocess": 26, "explain_handle": 1}.items():
        scraped += [line.replace("inference", step) for line in inferences]
        if f"model_metrics ts_handler_inference.{model}" in lines:
            lines[f"model_metrics ts_handler_{step}.{model}"] = runs
    return {"replies": answers, "series": sorted(scraped), "lines": lines}
