"""Asks live servers for more than a scrape: their open requests, and a sample of recent ones.

docs/internals/live.md describes the reply.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message
from math import ceil
from typing import Any
from urllib.parse import urlsplit

from ..._scrape.endpoint import LIVE_AVAILABLE, LIVE_HEADER, LIVE_PARAMETER
from ..errors import PARSE_ERRORS, CommandError
from ..model.open_requests import LiveState, OpenPlace, Withheld, WorkerStatus
from ..model.request import MAX_NAME_LENGTH
from .log_lines import parse_cause
from .reader import LineReader
from .sources import url_lines

_VERSION = 1
_STATUS_START = '{"stepwatch_live"'
_match_gauge = re.compile(
    r"stepwatch_requests_(in_flight|oldest_open_seconds)\{.*\} (\S+)\s*$"
).match


class LiveReader:
    """Give `scrape_lines` to whatever reads the scrapes, and then call `read_recent`."""

    def __init__(self, token: str | None, timeout: float) -> None:
        self._token, self._timeout = token, timeout
        self.state = LiveState()
        self.warnings: list[str] = []
        self._offers: dict[str, str | None] = {}
        self._gauges: dict[str, list[tuple[str, float]]] = {}

    def scrape_lines(self, url: str) -> Iterator[str | None]:
        """Yield a scrape's lines, and note what its server offers and its gauges of requests."""

        def note_offer(headers: Message) -> None:
            self._offers[url] = headers.get(LIVE_HEADER)

        gauges = self._gauges[url] = []
        for line in url_lines(url, self._token, self._timeout, note_offer):
            if line and (gauge := _match_gauge(line)):
                with suppress(ValueError):
                    gauges.append((gauge[1], _number(float(gauge[2]))))
            yield line

    def read_recent(self, sample: LineReader, seconds: float) -> bool:
        """Fill in `state` and `sample`. Tell whether every server gave its recent requests."""
        gave_sample = [self._read_server(url, sample, seconds) for url in self._offers]
        return all(gave_sample)

    def _read_server(self, url: str, sample: LineReader, seconds: float) -> bool:
        if (offer := self._offers[url]) == LIVE_AVAILABLE:
            live_url = urlsplit(url)._replace(query=f"{LIVE_PARAMETER}={ceil(seconds)}").geturl()
            workers: list[WorkerStatus] = []
            try:
                sample.read(url, self._sample_lines(live_url, workers))
            except CommandError as error:
                self.warnings.append(f"The report has only the scrape of {url}: {error}")
            else:
                self.state.workers += workers
                self.state.worker_counts.append(len(workers))
                return True
        else:
            is_known = any(offer == each.value for each in Withheld)
            self.state.withheld.add(Withheld(offer if is_known else None))
        for name, value in self._gauges[url]:
            if name == "in_flight":
                self.state.in_flight = (self.state.in_flight or 0) + round(value)
            else:
                self.state.oldest = max(self.state.oldest, value)
        return False

    def _sample_lines(self, url: str, workers: list[WorkerStatus]) -> Iterator[str | None]:
        """Yield the lines of requests, and put those of workers into `workers`."""
        for line in url_lines(url, self._token, self._timeout):
            if not (line and line.startswith(_STATUS_START)):
                yield line
                continue
            try:
                workers.append(_worker(json.loads(line)))
            except PARSE_ERRORS:
                raise CommandError(
                    "its open requests cannot be read. Use the server's release of stepwatch."
                ) from None


def _worker(status: dict[str, Any]) -> WorkerStatus:
    if status["stepwatch_live"] != _VERSION:
        raise ValueError(status)
    name = " on ".join(str(each) for each in (status["worker"], status["hostname"]) if each)
    places = list(map(_place, status["open"]))
    return WorkerStatus(name[:MAX_NAME_LENGTH], _number(status["age_seconds"]), places)


def _place(entry: dict[str, Any]) -> OpenPlace:
    cause, model = parse_cause({**entry, "seconds": entry["quiet_seconds"]}), entry["model"]
    return OpenPlace(
        cause.site,
        (str(model[0]), str(model[1])) if model else None,
        entry["stuck"] is True,
        round(_number(entry["count"])),
        _number(entry["oldest_seconds"]),
        _number(entry["quiet_seconds"]),
        None if entry["usual_seconds"] is None else _number(entry["usual_seconds"]),
        str(entry["request_id"])[:MAX_NAME_LENGTH],
        cause.stack,
    )


def _number(value: float) -> float:
    if not 0 <= value < 1e12:
        raise ValueError(value)
    return float(value)
