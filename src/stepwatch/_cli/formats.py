"""Turns a line of Stepwatch's or KServe's into a request. A damaged one raises one of `DAMAGE`."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from .request import Request, divide
from .text import Refusal

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
NO_ID = "N.A."
MAX_RUNS = 1000

_JSON_VERSION = 1
_OUTCOMES = {name: name for name in ("ok", "client_error", "error", "cancelled")}
_RENAMED = {f"step_{name}": name for name in ("total", "before_steps", "queue")}
_OUR_END = re.compile(
    r"(\S+), before_steps_ms: (\S+), queue_ms: (\S+), "
    r"model_name: (\S*), model_version: (\S*), outcome: (\w+)"
)
_KSERVE_STEPS = re.compile(
    r"preprocess_ms: \S+, explain_ms: \S+, predict_ms: \S+, postprocess_ms: [\d.e+-]++(?!,)"
)


def from_json(line: dict[str, Any]) -> Request:
    version = line["stepwatch"]
    if version != _JSON_VERSION:
        if version > _JSON_VERSION:
            raise Refusal(
                f"the JSON lines are of version {version}, and this release reads "
                f"version {_JSON_VERSION}. Upgrade stepwatch."
            )
        raise ValueError(version)
    # Adding "" refuses whatever is not text.
    runs = [
        (s["name"] + "", s["parent"], s["start_seconds"], s["duration_seconds"], "batch_size" in s)
        for s in line["steps"]
    ]
    if len(runs) > MAX_RUNS:
        raise ValueError(len(runs))
    labels = line["labels"]
    times, own = divide(runs, line["unlisted_seconds"])
    return Request(
        line["request_id"] + "",
        (labels["model_name"] + "", labels["model_version"] + ""),
        _OUTCOMES[line["outcome"]],
        line["total_seconds"],
        times,
        own,
        runs,
    ).settle(line["body_read_seconds"], line["before_steps_seconds"], line["queue_seconds"])


def from_latency_line(text: str) -> Request:
    """Read what follows `requestId: `. KServe's own line gives a request with no outcome."""
    at = text.rindex(", preprocess_ms: ")  # KServe logs the client's id as it came.
    fields, ours, end = text[at + 2 :].partition(", total_ms: ")
    found = _OUR_END.match(end) if ours else _KSERVE_STEPS.match(fields)
    if not found:
        raise ValueError(text)
    times = {}
    for field in (fields if ours else found[0]).split(", "):
        name, value = field.split("_ms: ")
        if value != "0":  # A step that ran is at least 0.0.
            times[_step(name)] = float(value) / 1000
    if not ours:
        return Request(text[:at], ("", ""), None, sum(times.values()), times, times).checked()
    total, before, queue, name, version, outcome = found.groups()
    model = unquote(name), unquote(version)
    request = Request(text[:at], model, _OUTCOMES[outcome], float(total) / 1000, times, dict(times))
    return request.settle(None, _seconds(before), _seconds(queue))


def _seconds(milliseconds: str) -> float | None:
    return None if milliseconds == "0" else float(milliseconds) / 1000


@lru_cache(maxsize=256)
def _step(field: str) -> str:
    return _RENAMED.get(field) or unquote(field)
