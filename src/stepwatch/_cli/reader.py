"""Sorts lines of any kind, in any order, into a summary for each model."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from . import formats, torchserve
from .request import Request
from .scrape import SAMPLE, Scrape
from .sources import MAX_LINE
from .summary import Summary
from .tally import MAX_NAME, OTHER, Tally
from .text import counted
from .torchserve import FRONTEND, FRONTEND_BY_NAME, HANDLER

JSON, LATENCY, KSERVE = "JSON lines", "latency lines", "KServe's log"
MAX_MODELS = 250  # in each format
MAX_FOUND = 20
_KEPT_IDS = 10_000
_BY_DETAIL = (JSON, LATENCY, KSERVE, HANDLER, FRONTEND, FRONTEND_BY_NAME)
_MESSAGE_KEYS = ("log", "message", "msg", "event", "textPayload")

_find_object = re.compile(r'\{\s*"').search
_decode = json.JSONDecoder().raw_decode


class Reader:
    """Formats are never added together, since a server may log each request in several."""

    def __init__(self, wanted: str | None = None) -> None:
        self.lines = self.skipped = self.unreadable = 0
        self.first_unreadable = ""
        self.scrape = Scrape()
        self._wanted = wanted
        self._found: dict[str, list[Request]] = {source: [] for source in _BY_DETAIL}
        self._tallies: dict[str, dict[tuple[str, str], Tally]] = {s: {} for s in _BY_DETAIL}
        self._first_ids: dict[str, set[str]] = {source: set() for source in _BY_DETAIL}
        self._used: Counter[str] = Counter()
        self._torchserve = torchserve.TorchServe(self._add)
        self._partial: dict[str, str] = {}

    def read(self, name: str, lines: Iterable[str | None]) -> None:
        """Take a source's lines. None stands for a line that was too long."""
        for number, line in enumerate(lines, 1):
            self.lines += 1
            try:
                if line is None:
                    raise ValueError("too long")
                if not self._take(line):
                    self.skipped += 1
            except (*formats.DAMAGE, RecursionError):
                self.unreadable += 1
                self.first_unreadable = self.first_unreadable or f"line {number:,} of {name}"

    def _take(self, line: str) -> bool:
        """Tell whether the line was of use. Whatever precedes a known format is a prefix."""
        brace = _find_object(line)
        mark = line.find("requestId: ", 0, brace.start() if brace else None)
        if brace and mark < 0:
            try:
                found = _decode(line, brace.start())[0]
            except ValueError:
                if '"stepwatch' in line or "preprocess_ms" in line:
                    raise
            else:
                if "stepwatch" in found:
                    self._add(JSON, formats.from_json(found))
                    return True
                if (message := self._unwrap(found)) is not None:
                    return self._take(message)
            mark = line.find("requestId: ")
        if mark >= 0 and "preprocess_ms" in line:
            request = formats.from_latency_line(line[mark + len("requestId: ") :])
            self._add(LATENCY if request.outcome else KSERVE, request)
            return True
        if sample := SAMPLE.match(line):
            self.scrape.read(sample)
            return True
        return "|#hostname:" in line and self._torchserve.read(line)

    def _unwrap(self, entry: dict[str, Any]) -> str | None:
        """Return the message in a line of Docker's, or of a JSON log formatter's."""
        key = next((key for key in _MESSAGE_KEYS if isinstance(entry.get(key), str)), None)
        if key != "log" or entry.get("stream") not in ("stdout", "stderr"):
            return None if key is None else str(entry[key])
        message: str = self._partial.pop(entry["stream"], "") + entry["log"]
        if entry["log"].endswith("\n") or len(entry["log"]) < 4096:
            return message
        self._partial[entry["stream"]] = message[:MAX_LINE]  # Docker cuts lines every 16 kB.
        return ""

    def _add(self, source: str, request: Request) -> None:
        tallies = self._tallies[source]
        tally = tallies.get(request.model)
        if tally is None:
            model = request.model[0][:MAX_NAME], request.model[1][:MAX_NAME]
            if model not in tallies and len(tallies) >= MAX_MODELS:
                model = OTHER, OTHER
            tally = tallies[model] = tallies.get(model) or Tally(model, self._used)
        tally.add(request)
        if len(ids := self._first_ids[source]) < _KEPT_IDS:
            ids.add(request.id[:MAX_NAME])
        if request.id == self._wanted and len(self._found[source]) < MAX_FOUND:
            self._found[source].append(request)

    def found(self) -> list[Request]:
        """Return the requests that have the wanted id, from the format that tells the most."""
        self._torchserve.finish()
        return next(filter(None, self._found.values()), [])

    def summaries(self) -> list[Summary]:
        self._torchserve.finish()
        names = {name for tallies in self._tallies.values() for name, _ in tallies}
        names |= {name for name, _ in self._torchserve.arrivals}
        chosen = [summary for name in sorted(names) for summary in self._choose(name)]
        for summary in chosen:
            if summary.model[0] == OTHER:
                summary.notes.append("These are the models past the limit on names, together.")
        return sorted(chosen + self.scrape.summaries(), key=lambda summary: summary.model)

    def _choose(self, name: str) -> list[Summary]:
        """Summarize a model from the most detailed format that has nearly all of its requests."""
        options = {
            source: [t.summary(source) for t in self._named(source, name)]
            for source in (JSON, LATENCY)
        }
        options[KSERVE] = [
            self._kserve(t) for t in self._named(KSERVE, name) if not self._echoes(t)
        ]
        options["TorchServe's logs"] = self._from_torchserve(name)
        counts = {s: sum(each.requests or 0 for each in found) for s, found in options.items()}
        best = next(s for s, count in counts.items() if count >= 0.9 * max(counts.values()))
        for source, count in counts.items():
            if count and source != best:
                options[best][0].notes.append(
                    f"Left out, so that none counts twice: {counted(count, 'request')} in {source}."
                )
        return options[best]

    def _named(self, source: str, name: str) -> list[Tally]:
        return [tally for model, tally in self._tallies[source].items() if model[0] == name]

    def _echoes(self, kserve: Tally) -> bool:
        """Tell whether KServe's lines, which name no model, are of requests that ours have too."""
        return any(
            self._first_ids[source] & self._first_ids[KSERVE] - {formats.NO_ID}
            and sum(each.count for each in self._tallies[source].values()) >= 0.9 * kserve.count
            for source in (JSON, LATENCY)
        )

    def _kserve(self, tally: Tally) -> Summary:
        summary = tally.summary(KSERVE, "all steps")
        summary.notes.append("KServe logs no model, no failed request and no time outside steps.")
        return summary

    def _from_torchserve(self, name: str) -> list[Summary]:
        arrivals = {m: count for m, count in self._torchserve.arrivals.items() if m[0] == name}
        handlers = [tally.summary(HANDLER, "handler") for tally in self._named(HANDLER, name)]
        for handler in handlers:
            torchserve.set_timers_apart(handler)
        versions = {tally.model: tally.summary(FRONTEND) for tally in self._named(FRONTEND, name)}
        if handlers and (together := self._named(FRONTEND_BY_NAME, name)):
            frontend = together[0].summary(FRONTEND)
            if len(models := {*versions, *arrivals}) == 1:
                frontend.model = models.pop()
            torchserve.count_failures(frontend, sum(arrivals.values()))
            return torchserve.join(frontend, handlers[0])
        for model in arrivals.keys() - versions.keys():  # Every request failed.
            versions[model] = Summary(model, FRONTEND, 0, None, None, [])
        for model, summary in versions.items():
            torchserve.count_failures(summary, arrivals.get(model, 0))
        return [*versions.values(), *handlers]
