"""What a scrape tells of why requests took their time."""

from collections import defaultdict

from ..formatting import duration, pluralize
from ..model.causes import (
    ACTIVITIES,
    BEFORE_APP,
    MATERIAL_SECONDS,
    STALL_SECONDS,
    UNKNOWN,
    Blame,
    Evidence,
    Split,
)
from ..model.traffic import Row
from .scrape import (
    GC_PAUSE,
    LOOP_HELD,
    LOOP_LAG,
    POOL_WAITING,
    STEP_DURATION,
    Scrape,
    Series,
)
from .waits import WaitTotals

_LONG_COLLECTION_SECONDS = 0.1
_MAX_RARE_STALLS = 4  # As when each of a few workers loads a model.
_MIN_SAMPLED_SECONDS = 0.2


class ServerSignals:
    """The metrics that describe a server's processes, and so are evidence for all of its models."""

    def __init__(self, scrape: Scrape) -> None:
        self._is_recent = scrape.is_recent
        self._lag = self._pauses = Series()
        self._waiting: dict[str, float] = {}  # By pool.
        self._held: dict[tuple[str, str], float] = {}  # By step and route.
        self._runs: defaultdict[str, float] = defaultdict(float)  # By step.
        for key, series in scrape.series.items():
            if key.family == LOOP_LAG:
                self._lag = series
            elif key.family == GC_PAUSE:
                self._pauses = series
            elif key.family == POOL_WAITING and series.sum:
                self._waiting[key.label] = series.sum
            elif key.family == LOOP_HELD and series.sum:
                self._held[key.label, key.second_label] = series.sum
            elif key.family == STEP_DURATION:
                self._runs[key.label] += series.count or 0.0
        self._hold_by_step: dict[str, float] = {}
        for (step, _), seconds in self._held.items():
            if runs := self._runs.get(step):
                self._hold_by_step[step] = self._hold_by_step.get(step, 0.0) + seconds / runs
        self._holders = sorted(self._held, key=self._held.__getitem__, reverse=True)[:50]

    def notes(self) -> list[str]:
        notes = [
            f"{pluralize(int(count), 'call')} waited for a thread of {pool}'s pool at the scrape."
            for pool, count in list(self._waiting.items())[:2]
        ]
        count, seconds = self._pauses.above(_LONG_COLLECTION_SECONDS)
        if count >= 3 or (count and self._is_recent):
            notes.append(
                f"The garbage collector made {pluralize(int(count), 'pause')} of over "
                f"{duration(_LONG_COLLECTION_SECONDS)}, about {duration(seconds)} in all."
            )
        return notes

    def evidence(
        self, total: Row, waits: WaitTotals, loop_lag: float, causes: dict[tuple[str, str], float]
    ) -> Evidence:
        """Return the evidence for one model.

        Args:
            total: Its requests' time in the app.
            loop_lag: The sum over its requests.
            causes: Its seconds by step and cause.
        """
        requests, mean = total.count or 1, total.mean or 0.0
        evidence = Evidence(requests, loop_lag / requests, mean, hold_by_step=self._hold_by_step)
        evidence.waiting_for_threads = bool(self._waiting)
        holds, held_seconds = self._lag.above(MATERIAL_SECONDS / 2)
        evidence.hold_seconds = held_seconds / (holds or 1)
        collecting, late = (each.above(MATERIAL_SECONDS)[1] for each in (self._pauses, self._lag))
        evidence.collector_holds_loop = collecting > late / 2 > 0
        if not evidence.collector_holds_loop:
            evidence.rare_stalls = self._rare_stalls(total, waits)
        if causes:
            self._add_split(evidence, waits, causes)
        return evidence

    def _rare_stalls(self, total: Row, waits: WaitTotals) -> int:
        """Return the number of stalls, if they are few, met requests, and make most of the lag."""
        count, seconds = self._lag.above(STALL_SECONDS)
        met_requests = any(low >= STALL_SECONDS for low, *_ in total.histogram)
        met_requests |= waits.longest_server_wait >= STALL_SECONDS
        are_most = seconds > 0.7 * self._lag.above(MATERIAL_SECONDS)[1]
        is_rare = count <= _MAX_RARE_STALLS and not self._is_recent
        return int(count) if is_rare and met_requests and are_most else 0

    def _add_split(
        self, evidence: Evidence, waits: WaitTotals, causes: dict[tuple[str, str], float]
    ) -> None:
        evidence.split = split = Split()
        in_app = {key: seconds for key, seconds in causes.items() if key[1] not in BEFORE_APP}
        sampled = sum(in_app.values())
        evidence.too_few_samples = sampled < _MIN_SAMPLED_SECONDS
        if evidence.too_few_samples:
            split.causes[UNKNOWN] = evidence.app_seconds
        else:
            for (step, cause), seconds in in_app.items():
                known = cause if cause in ACTIVITIES else UNKNOWN
                self._add(split, known, step, seconds / sampled * evidence.app_seconds)
                if cause in ("running", "blocked") and step:
                    held = sum(self._held[each] for each in self._holders if each[0] == step)
                    evidence.own_loop_hold += min(seconds, held) / evidence.requests
        # Without steps, only the lag can tell whether the request's own code was on the loop.
        own = split.causes.get("running", 0.0) + split.causes.get("blocked", 0.0)
        evidence.own_loop_hold = min(evidence.own_loop_hold or evidence.loop_lag, own)

        split.causes["proxy_queue"], server_wait = waits.means()
        root = self._root_of_server_wait(evidence, split, server_wait)
        steps = {step: s for (step, cause), s in causes.items() if cause == "server_queue" and s}
        whole = sum(steps.values())
        for step, seconds in steps.items() or [("", 1.0)]:
            self._add(split, root, step, seconds / (whole or 1.0) * server_wait)

    def _add(self, split: Split, cause: str, step: str, seconds: float) -> None:
        routes = [route for each, route in self._holders if each == step and cause == "event_loop"]
        route = routes[0] if routes else None
        split.causes[cause] += seconds
        split.code[Blame(cause, step or None, route)] += seconds

    def _root_of_server_wait(self, evidence: Evidence, split: Split, wait: float) -> str:
        """Return what the wait at the server counts for, which a scrape does not say itself."""
        long_holds, _ = self._lag.above(max(wait / 4, MATERIAL_SECONDS))
        if not evidence.loop_was_held and long_holds <= _MAX_RARE_STALLS:
            return "server_queue"
        if evidence.collector_holds_loop:
            return "gc"
        for cause in ("gil", "cpu_wait"):  # These make the loop late with no code on it to blame.
            if split.causes.get(cause, 0.0) > evidence.app_seconds / 2:
                return cause
        return "event_loop"
