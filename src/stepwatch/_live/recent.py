"""A sample of the requests that end in one period, as weighted JSON lines.

The slowest are all kept. The others fall into *strata* of requests that are alike, and each stratum
keeps a uniform sample of its own, by reservoir sampling. A line's weight is the number of requests
that it stands for, so counts by model, route and outcome are kept, and means are unbiased.
"""

import heapq
import random
from dataclasses import replace
from itertools import count
from math import frexp
from typing import Any

from .._core.records import RequestRecord
from ..exporters._json_log import json_line

MAX_SAMPLED, SLOWEST_KEPT = 100, 10
_MAX_STRATA = 200  # Later requests are told apart only by their model and their outcome.
_MAX_STEPS = 64  # Further steps count in the line's `unlisted_seconds`.

_StratumKey = tuple[Any, ...]


class KeptRequest:
    """A record, which is dropped once it has been encoded, off the request's path."""

    def __init__(self, record: RequestRecord, server_wait: float | None) -> None:
        self.record: RequestRecord | None = _fit_to_keep(record)
        self.arrived_at = record.time
        # A report estimates an unmeasured wait from the line before, which a sample lacks.
        self._estimate = server_wait if record.server_queue is None else None
        self._unclosed_line = ""

    def line(self, weight: int) -> str:
        if self.record:
            self._unclosed_line, self.record = json_line(self.record).removesuffix("}"), None
            if self._estimate is not None:
                self._unclosed_line += f',"server_queue_estimate_seconds":{self._estimate:.9f}'
        return f'{self._unclosed_line},"weight":{weight}}}\n'


def _fit_to_keep(record: RequestRecord) -> RequestRecord:
    """Return the record, or a copy if it has many steps, or spans, which must not be kept alive."""
    steps, more = record.steps[:_MAX_STEPS], record.steps[_MAX_STEPS:]
    if not more and all(getattr(each, "_span", None) is None for each in (record, *steps)):
        return record
    unlisted = *record._unlisted, *((step.name, step.parents, step.duration) for step in more)
    # `replace` copies only fields, and a span is none.
    return replace(
        record, steps=tuple(map(replace, steps)), _unlisted=unlisted, _share_corrections=()
    )


class _Stratum:
    __slots__ = ("count", "kept", "offered")

    def __init__(self) -> None:
        self.count = self.offered = 0  # Its requests, and the records that stood for them.
        self.kept: list[KeptRequest] = []


class RequestSample:
    """Its caller must keep two threads from using it at once.

    Args:
        chance: Not the shared generator, which the app may have seeded.

    Attributes:
        added: The number of requests so far.
    """

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._strata: dict[_StratumKey, _Stratum] = {}
        self._capacity = MAX_SAMPLED  # Of each stratum. It falls as they fill up.
        self._sampled = 0
        self._slowest: list[tuple[float, int, _StratumKey, KeptRequest]] = []  # A heap.
        self._slow_above = -1.0
        self._order = count()
        self.added = 0

    def add(self, record: RequestRecord, server_wait: float | None, weight: int = 1) -> None:
        """Count a request, which stands for `weight` of them.

        `server_wait` is the latest wait at the server that was measured.
        """
        self.added += weight
        total = record.duration + (server_wait or 0.0) + (record.proxy_queue or 0.0)
        key: _StratumKey = (
            record.labels.key,
            record.outcome,
            record.route,
            frexp(total * total)[1],  # Equal for totals within a factor of 1.4.
            # Few quick requests have causes or a measured wait, so those would seldom be kept.
            not record.sample_weight,
            record.server_queue is None,
        )
        kept = None
        if total > self._slow_above and weight == 1:
            entry = total, next(self._order), key, KeptRequest(record, server_wait)
            if len(self._slowest) < SLOWEST_KEPT:
                return heapq.heappush(self._slowest, entry)
            *_, key, kept = heapq.heappushpop(self._slowest, entry)  # That one is sampled instead.
            self._slow_above = self._slowest[0][0]
        stratum = self._strata.get(key) or self._new_stratum(key)
        stratum.count += weight
        stratum.offered += 1
        if self._chance.random() * stratum.offered < self._capacity:
            self._keep(stratum, kept or KeptRequest(record, server_wait))

    def weighted(self) -> list[tuple[KeptRequest, int]]:
        """Return the kept requests by arrival, with whole weights that add up to all requests."""
        found = [(kept, 1) for *_, kept in self._slowest]
        for stratum in list(self._strata.values()):
            weight, remainder = divmod(stratum.count, len(stratum.kept))
            found += [(kept, weight + (at < remainder)) for at, kept in enumerate(stratum.kept)]
        return sorted(found, key=lambda each: each[0].arrived_at)

    def _new_stratum(self, key: _StratumKey) -> _Stratum:
        if len(self._strata) >= _MAX_STRATA:
            labels, outcome, *_ = key
            key = labels[:2], outcome
        return self._strata.setdefault(key, _Stratum())

    def _keep(self, stratum: _Stratum, kept: KeptRequest) -> None:
        if len(stratum.kept) == self._capacity:
            stratum.kept[self._chance.randrange(self._capacity)] = kept
            return
        stratum.kept.append(kept)
        self._sampled += 1
        while self._sampled > MAX_SAMPLED and self._capacity > 1:
            self._capacity -= 1
            for each in list(self._strata.values()):
                if len(each.kept) > self._capacity:
                    del each.kept[self._chance.randrange(len(each.kept))]
                    self._sampled -= 1
