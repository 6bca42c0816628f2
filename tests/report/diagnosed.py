"""Builds JSON lines and scrapes as a server with diagnosis writes them, from times in ms."""

import json
from datetime import UTC, datetime

FORWARD = {"step": "predict", "route": "/p", "function": "forward", "file": "model.py", "line": 41}
BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, float("inf"))
MODEL = {"model_name": "m", "model_version": "1"}


def cause(name, ms, **code):
    return {"cause": name, "seconds": ms / 1000, **code}


def line(*causes, steps=None, ms=None, at=0, model="m", lag=None, held=0, weight=1, **keys):
    """Return a line whose total and waits follow from its causes. With `ms`, diagnosis is off."""

    def seconds(*names):
        return sum(each["seconds"] for each in causes if each["cause"] in names)

    waits = seconds("proxy_queue", "server_queue")
    runs, start = [], 0.0
    for name, step_ms in (steps or {}).items():
        times = {"start_seconds": start, "duration_seconds": step_ms / 1000}
        runs.append({"name": name, "parent": None, **times, "error": None})
        start += step_ms / 1000
    return {
        "stepwatch": 1,
        "request_id": "id",
        "time": datetime.fromtimestamp(1e9 + at, UTC).isoformat(),
        "labels": {"model_name": model, "model_version": model and "1"},
        "route": "/p",
        "outcome": "ok",
        "total_seconds": ms / 1000 if ms else sum(each["seconds"] for each in causes) - waits,
        "body_read_seconds": 0,
        "before_steps_seconds": None,
        "queue_seconds": None,
        "steps": runs,
        "unlisted_seconds": {},
        "worker": 7,
        "inference": bool(model),
        "loop_lag_seconds": lag and lag / 1000,
        "proxy_queue_seconds": seconds("proxy_queue") or None,
        "server_queue_seconds": None if ms else seconds("server_queue"),
        "causes": None if ms else list(causes),
        "sample_weight": weight,
        "loop_held_seconds": held / 1000,
    } | keys


def unsampled(ms, **keys):
    return line(ms=ms, weight=0, causes=[], server_queue_seconds=0, **keys)


def server(**facts):
    defaults = {"workers": 1, "cores": 2.0, "native_threads": {}, "throttled_share": 0.0}
    return defaults | {"lacks_nodelay": False} | facts


def log(*lines):
    return "".join(json.dumps(each) + "\n" for each in lines)


def sample(name, value, **labels):
    pairs = ",".join(f'{key}="{text}"' for key, text in {"hostname": "h", **labels}.items())
    return f"stepwatch_{name}{{{pairs}}} {value}\n"


def histogram(name, times, **labels):
    seconds = [ms / 1000 for ms in times]
    buckets = (
        sample(f"{name}_seconds_bucket", sum(s <= bound for s in seconds), **labels, le=bound)
        for bound in BOUNDS
    )
    return (
        "".join(buckets)
        + sample(f"{name}_seconds_count", len(seconds), **labels)
        + sample(f"{name}_seconds_sum", sum(seconds), **labels)
    )


def scrape(requests, steps=None, lag=0, ticks=()):
    """Return the metrics that are always on. `lag` is the sum over the requests."""
    return (
        histogram("request_duration", requests, **MODEL, outcome="ok")
        + "".join(histogram("step_duration", v, **MODEL, step=k) for k, v in (steps or {}).items())
        + sample("request_loop_lag_seconds_total", lag / 1000, **MODEL)
        + histogram("event_loop_lag", [0.5] * 100 + list(ticks))
    )
