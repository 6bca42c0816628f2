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
# Finding a request's stratum would add a tenth to the cost of an empty request. So once a period
# has had many requests, each plain one (see `add`) that is added also stands for the next few,
# which are only counted. Their mean number is this share of the period's requests so far.
_MANY_REQUESTS, _SKIPPED_SHARE = 500, 1 / 200
_MAX_STRATA = 200  # Later requests are told apart only by their model and their outcome.
_MAX_STEPS = 64  # Further steps count in the line's `unlisted_seconds`.

_StratumKey = tuple[Any, ...]


class KeptRequest:
    """A record, which is dropped once it has been encoded, off the request's path."""

    def __init__(self, record: RequestRecord) -> None:
        self.record: RequestRecord | None = _fit_to_keep(record)
        self.arrived_at = record.time
        # A report estimates an unmeasured wait from the line before, which a sample lacks.
        self._estimate = record._server_queue_estimate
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
        to_skip, skipped: While `skipped < to_skip`, the caller counts a plain request by raising
            `skipped`, with no lock and no call of `add`.
    """

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._strata: dict[_StratumKey, _Stratum] = {}
        self._capacity = MAX_SAMPLED  # Of each stratum. It falls as they fill up.
        self._sampled = 0
        self._slowest: list[tuple[float, int, _StratumKey, KeptRequest]] = []  # A heap.
        self._slow_above = -1.0
        self._order = count()
        self._added = self._added_when_read = self.to_skip = self.skipped = 0
        self._stand_in = _Stratum()  # The one in which skipped requests count.

    @property
    def has_changed(self) -> bool:
        """Whether any request has come since the latest call of `weighted`."""
        return self._added + self.skipped > self._added_when_read

    def add(self, record: RequestRecord, is_plain: bool = False) -> None:
        """Count a request.

        Args:
            is_plain: Whether it is quick and successful, and has neither causes nor waits.
        """
        self._added += 1
        server_wait = record.server_queue or record._server_queue_estimate or 0.0
        total = record.duration + server_wait + (record.proxy_queue or 0.0)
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
        if total > self._slow_above:
            entry = total, next(self._order), key, KeptRequest(record)
            if len(self._slowest) < SLOWEST_KEPT:
                return heapq.heappush(self._slowest, entry)
            *_, key, kept = heapq.heappushpop(self._slowest, entry)  # That one is sampled instead.
            self._slow_above = self._slowest[0][0]
        stratum = self._strata.get(key) or self._new_stratum(key)
        stratum.count += 1
        stratum.offered += 1
        if is_plain and not kept and self._added > _MANY_REQUESTS:
            self._count_skipped()
            self._stand_in = stratum
            # The number varies, so that it cannot fall in step with the order of requests.
            self.to_skip = int(self._chance.random() * 2 * _SKIPPED_SHARE * self._added)
        if self._chance.random() * stratum.offered < self._capacity:
            self._keep(stratum, kept or KeptRequest(record))

    def weighted(self) -> list[tuple[KeptRequest, int]]:
        """Return the kept requests by arrival, with whole weights that add up to all requests."""
        self._count_skipped()
        self._added_when_read = self._added
        found = [(kept, 1) for *_, kept in self._slowest]
        for stratum in list(self._strata.values()):
            weight, remainder = divmod(stratum.count, len(stratum.kept))
            found += [(kept, weight + (at < remainder)) for at, kept in enumerate(stratum.kept)]
        return sorted(found, key=lambda each: each[0].arrived_at)

    def _count_skipped(self) -> None:
        skipped, self.skipped = self.skipped, 0
        self.to_skip -= skipped
        self._stand_in.count += skipped
        self._added += skipped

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
