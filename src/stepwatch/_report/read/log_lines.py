"""Parses the logs that have one line for each request: JSON lines, and latency lines.

docs/reference/formats.md describes both. A damaged line raises one of `PARSE_ERRORS`.
"""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from ..._core.self_time import TimedRun, step_times
from ..errors import LimitError, NewerFormatError
from ..model.causes import (
    ACTIVITIES,
    CAUSES,
    UNKNOWN,
    CauseSite,
    ContendedResource,
    LoggedCause,
    StackFrame,
)
from ..model.needs import KINDS, POOLS, NeedSite, Resource, ServerSetup
from ..model.parts import PROXY_QUEUE, SERVER_QUEUE
from ..model.request import (
    APP_SECONDS,
    BATCH_FRACTION,
    CPU_RATE,
    FIRST_CHUNK,
    FIRST_TOKEN,
    LOOP_CPU_RATE,
    LOOP_LAG,
    MAX_NAME_LENGTH,
    MAX_SECONDS,
    NATIVE_CPU_RATE,
    NEEDS_BASIS,
    PER_TOKEN,
    PROXY_WAIT,
    SAMPLES,
    SERVER_WAIT,
    THROTTLED_SHARE,
    TOKENS,
    WORKER_RATE,
    LoggedRequest,
    SecondsByPart,
)

JSON_VERSION = 1
KSERVE_NO_ID = "N.A."  # What KServe logs for a request that came without an id.

_MAX_STEPS = 1000  # In one line. Stepwatch itself lists at most 256 runs and 201 names.
_MAX_CAUSES = _MAX_FRAMES = 200  # In one line, and in one stack.
_MAX_WEIGHT = 1e9
_MAX_SLOTS = 4096  # Of a host's cores, and of its workers.
_MAX_VALUES, _MAX_VALUE = 16, 2.0**64
_MAX_TIME = 3e10  # In Unix time, about the year 2900.
_SAMPLE_SECONDS = 0.01  # A sampled request has at least one sample, and one for each such time.
_OUTPUT_KEYS = {
    FIRST_CHUNK: "first_chunk_seconds",
    FIRST_TOKEN: "first_token_seconds",
    PER_TOKEN: "time_per_token_seconds",
    TOKENS: "tokens",
}
_SITE_KEYS = ("root", "step", "route", "function", "file", "line", "generation", "activity")
_NEED_KEYS = ("kind", "name", "slots", "function", "file", "line", "in_app", "activity")
_ACTIVITIES = {name: name for name in ACTIVITIES}
_CAUSES = {name: name for name in CAUSES}
_OUTCOMES = {name: name for name in ("ok", "client_error", "error", "cancelled")}
# The latency line adds a prefix to a step that has the name of one of the line's own fields.
_PREFIXED_STEPS = {f"step_{name}": name for name in ("total", "before_steps", "queue")}

# KServe logs the client's id unescaped, so the id can imitate fields. The real ones come last.
_ID_AND_FIELDS = re.compile(r"(.*),\s++(preprocess_ms:\s.*)")
_KSERVE_FIELDS = re.compile(
    r"preprocess_ms: \S+, explain_ms: \S+, predict_ms: \S+, postprocess_ms: [\d.e+-]++(?!,)"
)
_STEPWATCH_FIELDS = re.compile(  # They follow "total_ms: ".
    r"(\S+), before_steps_ms: (\S+), queue_ms: (\S+), "
    r"model_name: (\S*), model_version: (\S*), outcome: (\w+)"
)


def parse_json_line(line: dict[str, Any]) -> LoggedRequest:
    """Return the request in a decoded JSON line."""
    version = line["stepwatch"]
    if version != JSON_VERSION:
        if isinstance(version, int) and JSON_VERSION < version < 1000:
            raise NewerFormatError(version)
        raise ValueError(version)
    steps, unlisted, labels = line["steps"], line["unlisted_seconds"], line["labels"]
    if len(steps) > _MAX_STEPS or len(unlisted) > _MAX_STEPS:
        raise LimitError(f"it has over {_MAX_STEPS:,} steps")
    runs: list[TimedRun] = []
    batch_size = None
    for step in steps:
        name, parent = step["name"][:MAX_NAME_LENGTH], step["parent"]
        start, seconds = step["start_seconds"], step["duration_seconds"]
        if not (0.0 <= start < MAX_SECONDS and seconds >= 0.0):
            raise ValueError(name)
        if in_batch := "batch_size" in step:
            batch_size = max(_optional_number(step["batch_size"]) or 1.0, 1.0)
        if parent is not None:
            parent = parent[:MAX_NAME_LENGTH]
        runs.append((name, parent, start, seconds, in_batch))
    if unlisted:
        unlisted = {name[:MAX_NAME_LENGTH]: seconds for name, seconds in unlisted.items()}
    durations, self_times = step_times(runs, unlisted)
    request = LoggedRequest(
        _name(line["request_id"]),
        (_name(labels["model_name"]), _name(labels["model_version"])),
        _OUTCOMES[line["outcome"]],
        line["total_seconds"],
        durations,
        self_times,
        runs,
    )
    request.add_phases(
        line["body_read_seconds"], line["before_steps_seconds"], line["queue_seconds"]
    )
    if batch_size:
        request.measures[BATCH_FRACTION] = 1 / batch_size
    request.arrived_at = started_at = datetime.fromisoformat(line["time"]).timestamp()
    if not 0.0 <= started_at < _MAX_TIME:
        raise ValueError(started_at)
    if "weight" in line:
        request.weight = max(round(_optional_number(line["weight"], _MAX_WEIGHT) or 1), 1)
        request.server_wait_estimate = _optional_number(line.get("server_queue_estimate_seconds"))
    if "worker" in line or "causes" in line:  # Older releases wrote neither.
        _add_diagnosis(request, line)
    request.values = _values(line)
    if line.get("tokens") or line.get("first_chunk_seconds"):
        for measure, key in _OUTPUT_KEYS.items():
            limit = _MAX_VALUE if measure == TOKENS else MAX_SECONDS
            if (number := _optional_number(line.get(key), limit)) is not None:
                request.measures[measure] = number
    return request


@lru_cache(maxsize=64)
def _worker_name(process_id: int, host: object) -> str:
    return f"{process_id} on {_name(host)}" if host else str(process_id)


def _values(line: dict[str, Any]) -> dict[str, float] | None:
    """Return the app's values, and the counts that need no call. None if there are none."""
    values = {}
    if line.get("request_bytes") or line.get("reply_bytes"):
        values = {"request_bytes": line["request_bytes"], "reply_bytes": line["reply_bytes"]}
    if tokens := line.get("tokens"):
        values["tokens"] = tokens
    if own := line.get("values"):
        if len(own) > _MAX_VALUES:
            raise LimitError(f"it has over {_MAX_VALUES} values")
        for name, value in own.items():
            values[name[:MAX_NAME_LENGTH]] = value
    for value in values.values():
        if not -_MAX_VALUE < value < _MAX_VALUE:
            raise ValueError(value)
    return values or None


def _add_diagnosis(request: LoggedRequest, line: dict[str, Any]) -> None:
    """Add what the line says of why its request took its time."""
    causes, inference = line.get("causes"), line.get("inference", True)
    if not isinstance(causes, list | None) or not isinstance(inference, bool):
        raise TypeError(line)
    if causes and len(causes) > _MAX_CAUSES:
        raise LimitError(f"it has over {_MAX_CAUSES} causes")
    request.route, request.inference = _name(line["route"]), inference
    if (process_id := _optional_integer(line.get("worker"))) is not None:
        request.worker = _worker_name(process_id, line["labels"].get("hostname"))
    measures, in_app = request.measures, request.total
    measures[APP_SECONDS] = in_app
    measures[LOOP_LAG] = min(_optional_number(line.get("loop_lag_seconds")) or 0.0, in_app)
    if (wait := _optional_number(line.get("proxy_queue_seconds"))) is not None:
        request.add_wait(PROXY_QUEUE, PROXY_WAIT, wait)
    if (wait := _optional_number(line.get("server_queue_seconds"))) is not None:
        request.add_wait(SERVER_QUEUE, SERVER_WAIT, wait)
    if causes is not None:
        request.causes = list(map(parse_cause, causes))
        request.sample_weight = _optional_number(line.get("sample_weight"), _MAX_WEIGHT) or 0.0
        request.loop_held = _optional_number(line.get("loop_held_seconds")) or 0.0
        if request.sample_weight:
            # The table multiplies by the weight, but those other requests' samples are lost.
            measures[SAMPLES] = max(in_app / _SAMPLE_SECONDS, 1.0) / request.weight
        if server := line.get("server"):
            _add_needs(request, line["needs"], server)


def parse_cause(entry: dict[str, Any]) -> LoggedCause:
    """Return one entry of a line's `causes`."""
    cause = _CAUSES.get(_name(entry["cause"]), UNKNOWN)  # A later release may know more causes.
    seconds, stack = _optional_number(entry["seconds"]), entry.get("stack") or []
    if seconds is None or not isinstance(stack, list):
        raise TypeError(entry)
    if len(stack) > _MAX_FRAMES:
        raise LimitError(f"it has a stack of over {_MAX_FRAMES} frames")
    site = _site(cause, *map(entry.get, _SITE_KEYS))
    if resource := entry.get("resource"):
        site = site._replace(resource=_resource(resource))
    frames = _stack(tuple(map(tuple, stack))) if stack else ()
    return LoggedCause(cause, seconds, site, _optional_name(entry.get("during")), frames)


@lru_cache(maxsize=64, typed=True)  # A few places in the code make most of a log's causes.
def _site(
    cause: str,
    root: object,
    step: object,
    route: object,
    function: object,
    file: object,
    line: object,
    generation: object,
    activity: object,
) -> CauseSite:
    route_name, function_name = _optional_name(route), _optional_name(function)
    return CauseSite(
        _CAUSES.get(_optional_name(root) or "", cause),
        _optional_name(step),
        route_name if route_name or function_name else None,  # "" alone means nothing.
        function_name,
        _optional_name(file),
        _optional_integer(line),
        _optional_integer(generation),
        _ACTIVITIES.get(_optional_name(activity) or ""),
    )


def _resource(entry: dict[str, Any]) -> ContendedResource | None:
    if entry["kind"] not in POOLS:  # A later release may know more kinds.
        return None
    slots, line = (_optional_integer(entry.get(key)) for key in ("slots", "line"))
    function, file = (_optional_name(entry.get(key)) for key in ("function", "file"))
    return ContendedResource(entry["kind"], slots, function, file, line)


def _add_needs(request: LoggedRequest, needs: list[dict[str, Any]], server: dict[str, Any]) -> None:
    if len(needs) > _MAX_CAUSES:
        raise LimitError(f"it has over {_MAX_CAUSES} needs")
    request.needs = [
        (_need_site(*map(each.get, _NEED_KEYS)), _optional_number(each["seconds"]) or 0.0)
        for each in needs
        if each["kind"] in KINDS
    ]
    counts = server["native_threads"]
    threads = counts.get("torch") or max(counts.values(), default=1)
    flags = (server.get(key) is True for key in ("lacks_nodelay", "uses_gpu"))
    request.setup = _setup(server.get("workers"), server["cores"], threads, *flags)
    measures = request.measures
    measures[NEEDS_BASIS] = measures[APP_SECONDS] * request.sample_weight
    if rate := _optional_number(server.get("requests_per_second"), _MAX_WEIGHT):
        measures[WORKER_RATE] = rate
        measures[CPU_RATE] = _optional_number(server["cpu_rate"]) or 0.0
        measures[LOOP_CPU_RATE] = _optional_number(server["loop_cpu_rate"]) or 0.0
    if native := _optional_number(server.get("native_cpu_rate")):
        measures[NATIVE_CPU_RATE] = native
    if throttled := _optional_number(server["throttled_share"]):
        measures[THROTTLED_SHARE] = throttled


@lru_cache(maxsize=64, typed=True)
def _need_site(kind: str, name: object, slots: object, *code: object) -> NeedSite:
    function, file, line, in_app, activity = code
    return NeedSite(
        Resource(kind, _optional_name(name), _count(slots) or None),
        _optional_name(function),
        _optional_name(file),
        _optional_integer(line),
        in_app is True,
        _ACTIVITIES.get(_optional_name(activity) or ""),
    )


@lru_cache(maxsize=64, typed=True)
def _setup(workers: object, cores: float, threads: object, *flags: bool) -> ServerSetup:
    """Workers that the server did not count are 0, and are counted from the log."""
    if not 0 < cores < _MAX_SLOTS:
        raise ValueError(cores)
    return ServerSetup(min(_count(workers), _MAX_SLOTS), cores, _count(threads), *flags)


def _count(value: object) -> int:
    return max(_optional_integer(value) or 0, 0)


@lru_cache(maxsize=64)
def _stack(frames: tuple[tuple[Any, ...], ...]) -> tuple[StackFrame, ...]:
    return tuple((_name(name), _name(file), _optional_integer(line)) for name, file, line in frames)


def _optional_number(value: Any, limit: float = MAX_SECONDS) -> float | None:
    if value is not None and not 0.0 <= value < limit:
        raise ValueError(value)
    return None if value is None else float(value)


def _optional_integer(value: object) -> int | None:
    if type(value) is float and value.is_integer():  # As pandas writes a column that has nulls.
        value = int(value)
    if value is None or (type(value) is int and abs(value) < 2**63):
        return value
    raise TypeError(value)


def _optional_name(value: object) -> str | None:
    return None if value is None else _name(value)


def parse_latency_line(text: str) -> LoggedRequest:
    """Return the request in the text after `requestId: `. KServe's own lines give no outcome."""
    request_id, fields = _match(_ID_AND_FIELDS, text).groups()
    request_id = request_id.strip()[:MAX_NAME_LENGTH]
    # A line that was copied from a web page or a chat can have other kinds of space.
    fields = " ".join(fields.split())
    steps, is_stepwatch, rest = fields.partition(", total_ms: ")
    if not is_stepwatch:
        durations = _step_durations(_match(_KSERVE_FIELDS, fields)[0])
        total_seconds = sum(durations.values())
        request = LoggedRequest(request_id, ("", ""), None, total_seconds, durations, durations)
        request.validate()
        return request

    total, before_steps, queue, name, version, outcome = _match(_STEPWATCH_FIELDS, rest).groups()
    model = unquote(name)[:MAX_NAME_LENGTH], unquote(version)[:MAX_NAME_LENGTH]
    durations = _step_durations(steps)
    request = LoggedRequest(
        request_id, model, _OUTCOMES[outcome], float(total) / 1000, durations, dict(durations)
    )
    request.add_phases(None, _optional_seconds(before_steps), _optional_seconds(queue))
    return request


def _step_durations(text: str) -> SecondsByPart:
    fields = text.split(", ")
    if len(fields) > _MAX_STEPS:
        raise LimitError(f"it has over {_MAX_STEPS:,} steps")
    durations: SecondsByPart = {}
    for field in fields:
        name, milliseconds = field.split("_ms: ")
        if milliseconds != "0":  # "0" is a step that did not run. One that took no time is "0.0".
            durations[_step_name(name)] = float(milliseconds) / 1000
    return durations


def _optional_seconds(milliseconds: str) -> float | None:
    return None if milliseconds == "0" else float(milliseconds) / 1000


def _step_name(field: str) -> str:
    return _PREFIXED_STEPS.get(field) or unquote(field)[:MAX_NAME_LENGTH]


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value[:MAX_NAME_LENGTH]


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.match(text):
        return match
    raise ValueError(text)
