"""TorchServe's logs, where a request is spread over several lines and two files."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from .request import LONGEST, OUTSIDE, QUEUE, WORKER, Request, Times
from .summary import Row, Summary

HANDLER, FRONTEND = "model_metrics.log", "ts_metrics.log"
# The frontend's requests again, with a model's versions together, as the handler's log has them.
FRONTEND_BY_NAME = "ts_metrics.log by name"
FAILURES = "Errors are the requests that have no latency line: they failed, or had not ended."

_MAX_OPEN = 10_000
_SECONDS = {"ms": 1e-3, "Milliseconds": 1e-3, "s": 1.0, "Seconds": 1.0, "Microseconds": 1e-6}
_MODEL = re.compile(r"(?:^|,)(?:ModelName|model_name):([^,]*)(?:,model_version:([^,]*))?")
_END = re.compile(r"hostname:[^,]*,(?:requestID:(.*),)?timestamp:\d")


class TorchServe:
    def __init__(self, add: Callable[[str, Request], None]) -> None:
        self.arrivals: Counter[tuple[str, str]] = Counter()
        self._add = add
        self._latencies: dict[tuple[str, str], list[float]] = {}
        self._open: dict[tuple[str, str], Times] = {}  # by model and request id

    def read(self, line: str) -> bool:
        """Take a line that holds `|#hostname:`, and tell whether it was of use."""
        if "[METRICS]" in line:  # The worker's echo of a line that is also logged properly.
            return False
        head, dimensions, end = line.rsplit("|#", 2)
        metric, _, value = head.rpartition(" ")[2].rpartition(":")
        name, _, unit = metric.partition(".")
        named, ended = _MODEL.search(dimensions), _END.match(end)
        if not ended:
            raise ValueError(line)
        if not named or not (unit in _SECONDS or name == "ts_inference_requests_total"):
            return False
        model, seconds = (named[1], named[2] or ""), float(value) * _SECONDS.get(unit, 0.0)
        if not 0.0 <= seconds < LONGEST:
            raise ValueError(value)
        if name == "ts_inference_requests_total":
            if model in self.arrivals or len(self.arrivals) < _MAX_OPEN:
                self.arrivals[model] += 1
        elif name == "ts_inference_latency_microseconds":
            self._latencies.setdefault(model, []).append(seconds)
            if len(self._latencies) > _MAX_OPEN or len(self._latencies[model]) > 1000:
                self._without_queue()
        elif name == "ts_queue_latency_microseconds":
            # It follows its request's latency, though other threads' lines can come between.
            waiting = self._latencies.get(model, [])
            total = next((each for each in waiting if each >= seconds), None)
            if total is None:
                return False
            waiting.remove(total)
            self._frontend(model, total, {QUEUE: seconds, WORKER: total - seconds})
        elif ended[1] in (None, "null"):
            return False
        else:
            for request_id in ended[1].split(","):
                times = self._open.setdefault(key := (model[0], request_id), {})
                times[name] = times.get(name, 0.0) + seconds
                if name == "PredictionTime":
                    self._close(key)
            if len(self._open) > _MAX_OPEN:
                for key in list(self._open)[: -_MAX_OPEN // 2]:
                    self._close(key)
        return True

    def finish(self) -> None:
        self._without_queue()
        for key in list(self._open):
            self._close(key)

    def _without_queue(self) -> None:
        while self._latencies:
            model, totals = self._latencies.popitem()
            for total in totals:
                self._frontend(model, total, {OUTSIDE: total})

    def _frontend(self, model: tuple[str, str], total: float, times: Times) -> None:
        self._add(FRONTEND, Request("", model, "ok", total, times, times))
        self._add(FRONTEND_BY_NAME, Request("", (model[0], ""), "ok", total, times, times))

    def _close(self, key: tuple[str, str]) -> None:
        logged = self._open.pop(key)
        total = logged.pop("PredictionTime", logged.pop("HandlerTime", None))
        if total is None or max([total, *logged.values()]) >= LONGEST:
            return  # The handler raised, or was loading its model.
        times = {name.removeprefix("ts_handler_"): each for name, each in logged.items()}
        # A handler's own timers may measure anything, so only TorchServe's are parts of the total.
        own = {name: each for name, each in times.items() if name not in logged}
        request = Request(key[1], (key[0], ""), None, total, times, own)
        self._add(HANDLER, request.settle(None, None, None))


def set_timers_apart(handler: Summary) -> None:
    timers = [row for row in handler.rows if row.mean and not row.own and row.name != OUTSIDE]
    for row in timers:
        row.own = row.share = None
    if timers:
        handler.notes.append("The handler's own timers may measure anything, so have no share.")
    if all(row.own is None or row.name == OUTSIDE for row in handler.rows):
        handler.notes.append(
            "TorchServe logs steps if the model's YAML sets handler: profile: true."
        )


def count_failures(frontend: Summary, arrivals: int) -> None:
    done = frontend.requests or 0
    frontend.slowest = []  # They have no ids.
    frontend.requests = max(arrivals, done)
    frontend.outcomes = {"ok": done, "error": frontend.requests - done} if arrivals else None
    if arrivals > done:
        frontend.notes.append(FAILURES)


def join(frontend: Summary, handler: Summary) -> list[Summary]:
    """Put the handler's steps inside the frontend's totals, if both logs cover the same traffic."""
    assert frontend.total
    whole, done = frontend.total.mean or 0.0, frontend.total.count or 0
    if abs(done - (handler.requests or 0)) > 0.1 * done:
        frontend.notes.append(f"{HANDLER} covers other requests, so it is shown apart.")
        return [frontend, handler]
    rows = [row for row in frontend.rows if row.name == QUEUE]
    rows += [row for row in handler.rows if row.name != OUTSIDE]
    rest = whole - sum(row.own or 0.0 for row in rows)
    rows.append(Row(OUTSIDE, None, max(rest, 0.0), own=max(rest, 0.0)))
    joined = replace(
        frontend,
        source=f"{FRONTEND} and {HANDLER}",
        rows=[replace(row, share=None) for row in rows],
        slowest=handler.slowest,
        notes=list(dict.fromkeys(frontend.notes + handler.notes)),
    )
    if any(row.share is not None for row in handler.rows):
        joined.share_out(whole, -rest)
    else:
        joined.rows.pop()
    joined.notes.append("Only the handler's log has ids, so the slowest requests lack their queue.")
    if handler.tail and frontend.tail and frontend.tail.cause == WORKER and handler.tail.cause:
        joined.tail = replace(handler.tail, of="handler calls")
    return [joined]
