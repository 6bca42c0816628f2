"""What a scrape tells of why requests took their time. It has no rows, so much is inferred."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import inf

from ..model.causes import (
    BEFORE_APP,
    CAUSES,
    MATERIAL_SECONDS,
    STALL_SECONDS,
    UNKNOWN,
    CauseBreakdown,
    CauseSite,
)
from ..model.notes import Caveat, Note
from ..model.times import Times
from ..model.traffic import CauseEvidence, LoopEvidence
from .scrape import GC_PAUSE, LOOP_HELD, LOOP_LAG, POOL_WAITING, STEP_DURATION, Scrape, Series

_LONG_COLLECTION_SECONDS = 0.1
_MAX_RARE_STALLS = 4  # As when each of a few workers loads a model.
_MIN_SAMPLED_SECONDS = 0.2
_MAX_HOLDERS = 50  # Of the steps and routes that held the loop, only the heaviest are searched.


class ServerSignals:
    """The metrics that describe a server's processes, and so are evidence for all of its models."""

    def __init__(self, scrape: Scrape) -> None:
        self._is_recent = scrape.is_recent
        self._lag = self._pauses = Series()
        self._waiting: dict[str, float] = {}  # By pool.
        held: dict[tuple[str, str], float] = {}  # By step and route.
        runs: defaultdict[str, float] = defaultdict(float)  # By step.
        for key, series in scrape.series.items():
            if key.family == LOOP_LAG:
                self._lag = series
            elif key.family == GC_PAUSE:
                self._pauses = series
            elif key.family == POOL_WAITING and series.sum:
                self._waiting[key.label] = series.sum
            elif key.family == LOOP_HELD and series.sum:
                held[key.label, key.second_label] = series.sum
            elif key.family == STEP_DURATION:
                runs[key.label] += series.count or 0.0
        self._hold_by_step: dict[str, float] = {}
        for (step, _), seconds in held.items():
            if runs[step]:
                self._hold_by_step[step] = self._hold_by_step.get(step, 0.0) + seconds / runs[step]
        self._holders = dict(sorted(held.items(), key=lambda each: -each[1])[:_MAX_HOLDERS])

    def notes(self) -> list[Note]:
        notes = [
            Caveat.WAITING_FOR_THREADS(calls=count, pool=pool)
            for pool, count in list(self._waiting.items())[:2]
        ]
        count, seconds = self._pauses.above(_LONG_COLLECTION_SECONDS)
        if count >= 3 or (count and self._is_recent):
            notes.append(
                Caveat.LONG_COLLECTIONS(pauses=count, over=_LONG_COLLECTION_SECONDS, total=seconds)
            )
        return notes

    def loop_evidence(self, in_app: Times, server_wait: Times | None, lag: float) -> LoopEvidence:
        """Return the evidence for one model. `lag` is the sum over its requests."""
        requests = in_app.count or 1
        holds, held_seconds = self._lag.above(MATERIAL_SECONDS / 2)
        collecting, late = (each.above(MATERIAL_SECONDS)[1] for each in (self._pauses, self._lag))
        evidence = LoopEvidence(
            requests,
            lag / requests,
            in_app.mean,
            hold_seconds=held_seconds / (holds or 1),
            collector_holds_loop=collecting > late / 2 > 0,
            waiting_for_threads=bool(self._waiting),
        )
        bars = in_app.histogram() + (server_wait.histogram() if server_wait else [])
        met_a_stall = any(low >= STALL_SECONDS for low, *_ in bars)
        if met_a_stall and not evidence.collector_holds_loop:
            return replace(evidence, rare_stalls=self._rare_stalls())
        return evidence

    def _rare_stalls(self) -> int:
        """Return the number of stalls, if they are few, of unknown age, and most of the lag."""
        count, seconds = self._lag.above(STALL_SECONDS)
        are_most = seconds > 0.7 * self._lag.above(MATERIAL_SECONDS)[1]
        return int(count) if count <= _MAX_RARE_STALLS and are_most and not self._is_recent else 0

    def cause_evidence(
        self,
        loop: LoopEvidence,
        causes: Mapping[tuple[str, str], float],
        proxy_wait: float,
        server_wait: float,
    ) -> CauseEvidence:
        """Return the evidence for one model, from its seconds by step and cause, and mean waits."""
        sampled = {key: seconds for key, seconds in causes.items() if key[1] not in BEFORE_APP}
        sampled_seconds = sum(sampled.values())
        # Requests that are too quick to raise an alarm are mostly measured, and not sampled.
        is_quick = loop.app_seconds < MATERIAL_SECONDS
        enough = loop.requests * loop.app_seconds / 2 if is_quick else inf
        if too_few_samples := not sampled_seconds or sampled_seconds < min(
            enough, _MIN_SAMPLED_SECONDS
        ):
            sampled, sampled_seconds = {("", UNKNOWN): 1.0}, 1.0
        by_site: defaultdict[CauseSite, float] = defaultdict(float)
        own_hold = 0.0
        for (step, cause), seconds in sampled.items():
            by_site[self._site(cause, step)] += seconds / sampled_seconds * loop.app_seconds
            if cause in ("running", "blocked") and step:
                held = sum(each for (name, _), each in self._holders.items() if name == step)
                own_hold += min(seconds, held) / loop.requests
        in_app = CauseBreakdown(dict(by_site))
        # Without steps, only the lag can tell whether the request's own code was on the loop.
        own_hold = min(own_hold or loop.lag, in_app.seconds("running") + in_app.seconds("blocked"))

        by_site[CauseSite("proxy_queue")] = proxy_wait
        root = self._root_of_server_wait(loop, in_app, server_wait)
        steps = {step: s for (step, cause), s in causes.items() if cause == "server_queue" and s}
        whole = sum(steps.values()) or 1.0
        for step, seconds in steps.items() or [("", 1.0)]:
            by_site[self._site(root, step)] += seconds / whole * server_wait
        return CauseEvidence(
            loop.requests,
            CauseBreakdown(by_site),
            too_few_samples,
            own_hold,
            hold_by_step=self._hold_by_step,
        )

    def _site(self, cause: str, step: str) -> CauseSite:
        routes = (route for each, route in self._holders if each == step and cause == "event_loop")
        return CauseSite(cause if cause in CAUSES else UNKNOWN, step or None, next(routes, None))

    def _root_of_server_wait(self, loop: LoopEvidence, in_app: CauseBreakdown, wait: float) -> str:
        """Return what the wait at the server counts for, which a scrape does not say itself."""
        long_holds, _ = self._lag.above(max(wait / 4, MATERIAL_SECONDS))
        if not loop.was_held and long_holds <= _MAX_RARE_STALLS:
            return "server_queue"
        if loop.collector_holds_loop:
            return "gc"
        for cause in ("gil", "cpu_wait"):  # These make the loop late with no code on it to blame.
            if in_app.seconds(cause) > loop.app_seconds / 2:
                return cause
        return "event_loop"
