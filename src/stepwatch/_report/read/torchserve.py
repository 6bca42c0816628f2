"""Parses TorchServe's metric lines, and puts each request together from several of them.

TorchServe has a Java *frontend*, which logs each request's latency and queue time but no id, and
Python workers, which log the *handler's* times with ids but no model version. It also writes one
metric up to three times: see `Channel`.

The frontend's latency metrics are logged only from release 0.8 on, and only in `log` mode. Without
them, its times come from the console log's *job lines*, or else from `QueueTime`.
"""

import re
from collections import Counter, deque
from enum import Enum
from typing import NamedTuple
from urllib.parse import unquote

from ..model.parts import HANDLER, OUTSIDE_STEPS, QUEUE, WORKER
from ..model.request import MAX_NAME_LENGTH, MAX_SECONDS, LoggedRequest, Model, SecondsByPart
from ..model.traffic import Extent, Source
from .request_log import RequestLog, SectionKey
from .scrape import (
    TORCHSERVE_COUNTERS,
    TORCHSERVE_LATENCY,
    TORCHSERVE_QUEUE,
    TORCHSERVE_REQUESTS,
    TORCHSERVE_STEP_PREFIX,
)

FRONTEND_FILE, HANDLER_FILE = "ts_metrics.log", "model_metrics.log"
JOB_LINE_START = "Waiting time ns:"

_PREDICTION_TIME = "PredictionTime"  # The worker's whole call. Every request that ends has one.
_HANDLER_TIME = "HandlerTime"  # Missing if the handler overrides `handle`.
_QUEUE_TIME = "QueueTime"  # Once for each request that ends well. It has no model and no id.
_SECONDS_PER_UNIT = {
    "s": 1.0,
    "Seconds": 1.0,
    "ms": 1e-3,
    "Milliseconds": 1e-3,
    "Microseconds": 1e-6,
}
_MAX_UNPAIRED_LATENCIES = 1000
_MAX_PENDING_TIMES = 50_000

_MODEL = re.compile(r"(?:^|,)(?:ModelName|model_name):([^,]*)(?:,model_version:([^,]*))?")
# What follows "|#hostname:". The group is the request ids, joined by commas. Early releases log
# "timestamp:null" for the counts of replies.
_FRONTEND_ENDING = re.compile(r"[^,]*,(?:requestID:(.*),)?timestamp:(?:\d|null)")
_WORKER_ENDING = re.compile(r"[^,]*,\d+(?:,([^\s\x1b]*[^\s\x1b,]))?")
# The frontend has a thread for each worker, named W-<port>-<model>_<version>.
_THREAD = re.compile(r"\bW-\d+-([\w.-]+)")
# "Backend time" follows the wait. A request that failed has "Inference time" in its place.
_JOB_TIMES = re.compile(r"\s*(\d{1,15}),\s+(?:Backend|(Inference))\s+time\s+ns:\s+(\d{1,15})\b")


class Channel(Enum):
    """Where a line was written. Each can hold the same requests, so they are never added up.

    They are listed from the most detailed to the least.
    """

    WORKER_OUTPUT = "[METRICS] lines"
    """What the worker printed, in the console log. It has undeclared metrics too, in every mode."""
    METRICS_FILES = "the metrics logs"
    """ts_metrics.log and model_metrics.log."""
    CONSOLE = "the console log"
    """The copy of those two files' lines in standard output and in ts_log.log."""


class _MetricLine(NamedTuple):
    name: str
    model: Model
    seconds: float
    request_ids: list[str]


class TorchServeLogs:
    """Reads metric lines into a frontend's log and a handler's log for each channel."""

    def __init__(self, log: RequestLog) -> None:
        self.frontends = {channel: FrontendLog(FRONTEND_FILE, log) for channel in Channel}
        self.jobs = FrontendLog("job lines", log)
        self.queue_times = {
            channel: Source(_QUEUE_TIME, lists_requests=False, has_own_frontend=True)
            for channel in Channel
        }
        self.handlers = {channel: HandlerLog(channel, log) for channel in Channel}
        self._log = log
        self._recent_lines: deque[int] = deque(maxlen=32)

    def read_line(self, prefix: str, text: str) -> bool:
        """Add a line, split before the metric's name. Tell whether the report has a use for it."""
        is_queue_time = text.startswith(_QUEUE_TIME)
        if not (is_queue_time or "ModelName:" in text or "model_name:" in text):
            return False
        if prefix.endswith("[METRICS]"):
            channel = Channel.WORKER_OUTPUT
            if self._is_repeat(prefix, text):
                return False
        elif prefix.split()[-2:] in (["TS_METRICS", "-"], ["MODEL_METRICS", "-"]):
            channel = Channel.CONSOLE
        else:
            channel = Channel.METRICS_FILES
        if is_queue_time and self._has_latencies(channel):
            return False
        metric = _parse(text, channel)
        if metric is None:
            return False
        if metric.name in TORCHSERVE_COUNTERS:
            return self.frontends[channel].add(metric)
        if metric.model[0]:
            return self.handlers[channel].add(metric)
        queue: SecondsByPart = {QUEUE: metric.seconds}
        request = LoggedRequest("", _model_of_thread(prefix), None, metric.seconds, queue, queue)
        self._log.add(self.queue_times[channel], request)
        return True

    def read_job_line(self, prefix: str, text: str) -> bool:
        """Add a line, split around `JOB_LINE_START`. Tell whether the report has a use for it."""
        if self.frontends[Channel.CONSOLE].arrivals or self._is_repeat(prefix, text):
            return False
        model = _model_of_thread(prefix)
        if not model[0]:
            return False
        if not (times := _JOB_TIMES.match(text)):
            raise ValueError(text)
        self.jobs.add(_MetricLine(TORCHSERVE_REQUESTS, model, 0.0, []))
        if not times[2]:
            queue, backend = int(times[1]) / 1e9, int(times[3]) / 1e9
            self.jobs.add(_MetricLine(TORCHSERVE_LATENCY, model, queue + backend, []))
            self.jobs.add(_MetricLine(TORCHSERVE_QUEUE, model, queue, []))
        return True

    def _is_repeat(self, prefix: str, text: str) -> bool:
        """ts_log.log has some lines twice, and other threads' lines can come in between."""
        if (line := hash((prefix, text))) in self._recent_lines:
            return True
        self._recent_lines.append(line)
        return False

    def _has_latencies(self, channel: Channel) -> bool:
        """Tell whether a channel has lines that tell all that `QueueTime` does, and more."""
        has_job_lines = channel is Channel.CONSOLE and self.jobs.arrivals
        return bool(self.frontends[channel].arrivals or has_job_lines)

    def flush(self) -> None:
        """Count the requests whose last line never came."""
        for channel in Channel:
            self.frontends[channel].flush()
            self.handlers[channel].flush()


def _parse(text: str, channel: Channel) -> _MetricLine | None:
    """Parse `Name.unit:value|#dimensions|#hostname:...`. None if it is of no use to the report."""
    text, ending = text.rsplit("|#hostname:", 1)
    head, dimensions, *_ = text.split("|#")
    name_and_unit, _, value = head.rpartition(":")
    name, _, unit = name_and_unit.partition(".")
    ids = (_WORKER_ENDING if channel is Channel.WORKER_OUTPUT else _FRONTEND_ENDING).match(ending)
    if not ids:
        raise ValueError(ending)
    model = _MODEL.search(dimensions)
    if not ((model and model[1]) or name == _QUEUE_TIME):
        return None
    if not (unit in _SECONDS_PER_UNIT or name == TORCHSERVE_REQUESTS):
        return None
    seconds = float(value) * _SECONDS_PER_UNIT.get(unit, 0.0)
    if not 0.0 <= seconds < MAX_SECONDS:
        raise ValueError(value)
    return _MetricLine(
        _decode(name),
        (_decode(model[1]), _decode(model[2] or "")) if model else ("", ""),
        seconds,
        [_decode(each) for each in ids[1].split(",")] if ids[1] else [],
    )


def _model_of_thread(prefix: str) -> Model:
    """Return the model whose worker logged a line. The metrics files do not name the thread."""
    thread = _THREAD.search(prefix)
    name, _, version = (thread[1] if thread else "").rpartition("_")
    return (_decode(name), _decode(version)) if name else (_decode(version), "")


def _decode(text: str) -> str:
    """Undo the percent-encoding with which Stepwatch keeps a value from ending its field."""
    return unquote(text)[:MAX_NAME_LENGTH]


class FrontendLog:
    """Pairs each request's latency line with its queue line."""

    def __init__(self, name: str, log: RequestLog) -> None:
        self.source = Source(name, lists_requests=True, has_own_frontend=True)
        self._log = log
        self.arrivals: Counter[Model] = Counter()  # Failed requests are among these too.
        self._unpaired_latencies: list[tuple[Model, float]] = []

    def add(self, metric: _MetricLine) -> bool:
        """Add a metric, and tell whether it belongs to a request."""
        if metric.name == TORCHSERVE_REQUESTS:
            self.arrivals[self._log.section(SectionKey(self.source, metric.model)).key.model] += 1
            return True
        if metric.name == TORCHSERVE_LATENCY:
            self._unpaired_latencies.append((metric.model, metric.seconds))
            if len(self._unpaired_latencies) > _MAX_UNPAIRED_LATENCIES:
                self.flush()
            return True
        # A queue line follows its latency line, but other threads' lines can come in between.
        queue = metric.seconds
        for index, (model, total) in enumerate(self._unpaired_latencies):
            if model == metric.model and total >= queue:
                del self._unpaired_latencies[index]
                self._add_request(model, total, {QUEUE: queue, WORKER: total - queue})
                return True
        return False

    def flush(self) -> None:
        """Count the requests that have a latency line and no queue line."""
        for model, total in self._unpaired_latencies:
            self._add_request(model, total, {OUTSIDE_STEPS: total})
        self._unpaired_latencies.clear()

    def _add_request(self, model: Model, total: float, parts: SecondsByPart) -> None:
        self._log.add(self.source, LoggedRequest("", model, "ok", total, parts, parts))


class HandlerLog:
    """Collects the times that have the same request id.

    `PredictionTime` is TorchServe's last line for a request, but `handler_app` logs steps after it.
    So a request that has it stays open until a name repeats, as when a client reuses its id.
    """

    def __init__(self, channel: Channel, log: RequestLog) -> None:
        name = channel.value if channel is Channel.WORKER_OUTPUT else HANDLER_FILE
        self.source = Source(name, lists_requests=True, extent=Extent.HANDLER)
        self._log = log
        # Seconds by metric name, for each model name and request id. The oldest comes first.
        self._pending: dict[tuple[str, str], dict[str, float]] = {}
        self._pending_count = 0
        self._repeats: dict[tuple[str, str], int] = {}  # How many requests of a batch had the id.

    def add(self, metric: _MetricLine) -> bool:
        """Add a metric, and tell whether it belongs to a request."""
        name, request_ids = metric.name, metric.request_ids
        # "null" stands for no request, but a client can also choose it as an id.
        if not request_ids or (request_ids == ["null"] and name != _PREDICTION_TIME):
            return False
        # A line has the ids of a whole batch, and clients may send the same id more than once.
        for request_id, repeats in Counter(request_ids).items():
            key = metric.model[0], request_id
            if key in self._repeats and name in self._pending[key]:
                self._finish_request(key)
            times = self._pending.setdefault(key, {})
            self._pending_count += name not in times
            times[name] = times.get(name, 0.0) + metric.seconds
            if name == _PREDICTION_TIME:
                self._repeats[key] = repeats
            if self._pending_count > _MAX_PENDING_TIMES:
                self.flush(keep=_MAX_PENDING_TIMES // 2)
        return True

    def flush(self, keep: int = 0) -> None:
        """Finish the oldest requests, until at most `keep` times are pending."""
        for key in list(self._pending):
            if self._pending_count > keep:
                self._finish_request(key)

    def _finish_request(self, key: tuple[str, str]) -> None:
        model_name, request_id = key
        times, repeats = self._pending.pop(key), self._repeats.pop(key, 1)
        self._pending_count -= len(times)
        handler_time = times.pop(_HANDLER_TIME, None)
        total = times.pop(_PREDICTION_TIME, handler_time)
        if total is None or max([total, *times.values()]) >= MAX_SECONDS:
            return  # Without a total, the handler raised or was loading its model.

        # A handler's custom timers may measure anything, so they are not parts of the total.
        durations: SecondsByPart = {}
        self_times: SecondsByPart = {}
        for name, seconds in times.items():
            if name.startswith(TORCHSERVE_STEP_PREFIX):
                name = name.removeprefix(TORCHSERVE_STEP_PREFIX)
                self_times[name] = seconds
            durations[name] = seconds
        if not self_times:
            in_handler = total if handler_time is None else min(handler_time, total)
            durations[HANDLER] = self_times[HANDLER] = in_handler
        request = LoggedRequest(request_id, (model_name, ""), None, total, durations, self_times)
        request.add_phases()
        for _ in range(repeats):
            self._log.add(self.source, request)
