"""Publishes each worker's open and recent requests, and gathers those of the whole server."""

import gzip
import json
import os
import random
import secrets
import threading
from contextlib import suppress
from math import inf
from time import monotonic

from .._capture.request import Request
from .._core import catalog
from .._core.pipeline import Pipeline
from .._core.records import RequestRecord
from .._core.warnings import warn
from .._runtime import every_second, watch_forks
from .open_requests import OpenGroup, OpenRequests
from .recent import RequestSample

VERSION = 1
KEPT_SECONDS = 300.0
PERIOD_SECONDS = 10.0  # Each period has a sample of its own, in a file of its own.

_MAX_REPLY_BYTES = 8 << 20  # Compressed. A busy worker's five minutes take about 400 kB.
_QUICK_SECONDS = 0.001
_LOOKED_AT_PER_SECOND = 1000  # With more requests open, looks are further apart than a second.
_LATE_SECONDS = 3.0  # A tick that comes this long after the last shows that the process was paused.
_SECONDS_BETWEEN_WARNINGS = 300.0  # About the same line of code.


class Publisher:
    """A service that looks at the open requests once a second, for the gauge of the oldest.

    With `diagnose`, it also warns of stuck requests, and is an observer that samples finished ones.
    """

    def __init__(self, pipeline: Pipeline, *, diagnose: bool) -> None:
        self._pipeline, self._diagnose = pipeline, diagnose
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        self._is_running = False
        self._turn = threading.Lock()  # Ticks, scrapes and `close` take turns. No request does.
        self._posted_status = b""
        self._open = OpenRequests(self._pipeline)
        self._groups: list[OpenGroup] = []
        self._ticked_at = self._looked_at = self._period_began_at = monotonic()
        self._last_stuck_at: dict[object, float] = {}
        self._chance = random.Random()
        self._sample, self._period_id = RequestSample(self._chance), secrets.token_hex(8)

    def start(self) -> None:
        self._is_running = True
        self._pipeline.metrics.set(catalog.OLDEST_OPEN, (), 0.0)
        every_second(self._tick)

    def close(self) -> None:
        """Publish the last requests, since a worker that is replaced must still count."""
        was_running, self._is_running = self._is_running, False
        if was_running and self._turn.acquire(timeout=1):
            with suppress(OSError):
                try:
                    self._pipeline.metrics.set(catalog.OLDEST_OPEN, (), 0.0)
                    if self._diagnose and (bulletins := self._pipeline.store.bulletins()):
                        bulletins.withdraw_status()
                        self._publish_sample(period_is_over=True)
                finally:
                    self._turn.release()

    def request_finished(self, request: Request, record: RequestRecord) -> None:
        is_plain = (
            record.duration < _QUICK_SECONDS
            and record.outcome == "ok"
            and record.server_queue is None
            and not record.causes
        )
        sample = self._sample
        if is_plain and sample.skipped < sample.to_skip:
            sample.skipped += 1
            return
        with self._pipeline.store.lock:
            self._sample.add(record, is_plain)

    def gather(self, seconds: float) -> bytes | None:
        """Return a line for each live worker, and then the sample of the last `seconds`.

        The result is a series of gzip members. It is None if the workers share no files.
        """
        with self._turn:
            if self._is_running:
                self._look()
                self._publish()
        if not (bulletins := self._pipeline.store.bulletins()):
            return None
        statuses = "".join(
            json.dumps({**json.loads(content), "age_seconds": age}) + "\n"
            for age, content in bulletins.statuses()
        )
        samples = bulletins.recent(min(seconds, KEPT_SECONDS), _MAX_REPLY_BYTES)
        return b"".join([gzip.compress(statuses.encode(), 1), *samples])

    def _tick(self) -> None:
        with self._turn:
            try:
                if self._is_running:
                    self._look_and_publish()
            except Exception as error:
                self._pipeline.internal_error(error)

    def _look(self) -> None:
        now, count = monotonic(), len(self._pipeline.open_requests)
        if count <= _LOOKED_AT_PER_SECOND or now >= self._looked_at + count / _LOOKED_AT_PER_SECOND:
            self._looked_at = now
            self._pipeline.metrics.set(catalog.OLDEST_OPEN, (), self._open.look())
            self._groups = self._open.groups() if self._diagnose else []

    def _look_and_publish(self) -> None:
        self._look()
        if self._diagnose:
            now = monotonic()
            # After a time in which this process did not run, its requests only seem to be stuck.
            if now < self._ticked_at + _LATE_SECONDS:
                self._warn_of_stuck(now)
            self._ticked_at = now
            self._publish()

    def _warn_of_stuck(self, now: float) -> None:
        """Warn once for each line, until no request has been stuck there for some minutes."""
        for group in self._groups:
            if group.is_stuck and not group.involves_loop:  # A stall has a warning of its own.
                place = group.blame.location.frame
                if now > self._last_stuck_at.get(place, -inf) + _SECONDS_BETWEEN_WARNINGS:
                    warn(group.warning())
                self._last_stuck_at[place] = now

    def _publish(self) -> None:
        status = {
            "stepwatch_live": VERSION,
            "worker": os.getpid(),
            "hostname": self._pipeline.labeler.host_labels.get("hostname"),
            "open": [group.as_json() for group in self._groups],
        }
        # The store reports a full disk or a missing directory, and the next second tries again.
        with suppress(OSError):
            bulletins, content = self._pipeline.store.bulletins(), json.dumps(status).encode()
            if bulletins and not (content == self._posted_status and bulletins.renew_status()):
                bulletins.post_status(content)
                self._posted_status = content
        with suppress(OSError):
            self._publish_sample(monotonic() >= self._period_began_at + PERIOD_SECONDS)

    def _publish_sample(self, period_is_over: bool) -> None:
        store, period_id = self._pipeline.store, self._period_id
        with store.lock:
            weighted = self._sample.weighted() if self._sample.has_changed else []
            if period_is_over:
                self._sample, self._period_id = RequestSample(self._chance), secrets.token_hex(8)
                self._period_began_at = monotonic()
        for kept, _ in weighted:
            # Encoding drops the record, so each request is learned from once.
            if (record := kept.record) and record.outcome == "ok":
                self._open.learn(record.route, record.model_name, record.duration)
        lines = "".join(kept.line(weight) for kept, weight in weighted)
        if bulletins := store.bulletins():
            if lines:
                bulletins.post_recent(period_id, gzip.compress(lines.encode(), 1))
            if period_is_over:
                bulletins.remove_older_than(KEPT_SECONDS)
