"""Decides what holds a model's requests up. docs/internals/report.md states the rules."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ..model.causes import (
    MATERIAL_SECONDS,
    OWN_WORK,
    UNKNOWN,
    WAITS,
    CauseBreakdown,
    CauseSite,
    Culprit,
    is_material,
)
from ..model.needs import CPU, ServerLoad
from ..model.parts import BEFORE_STEPS, OUTSIDE_STEPS, QUEUE, SERVER_QUEUE, WAITS_BEFORE_APP
from ..model.traffic import CauseEvidence, Traffic

_MIN_REQUESTS = 3
_OVERHEAD_SHARE = 0.25
_BUSY_CPU_RATE, _MAX_HOP_TO_CPU_TIME = 0.6, 3.0
_NOTABLE_SHARE = 0.15  # So much waiting, or unknown time, rules out an all-clear.


class VerdictKind(Enum):
    # The data cannot tell.
    ONLY_WARM_UP = auto()
    TOO_FEW_REQUESTS = auto()
    TOO_FEW_SAMPLES = auto()
    MOSTLY_UNKNOWN = auto()
    RARE_STALLS = auto()
    # With diagnosis.
    TOO_QUICK_TO_DIVIDE = auto()
    QUICK = auto()
    WAIT = auto()
    OWN_WORK = auto()
    OWN_WORK_ON_LOOP = auto()
    # Without it.
    HELD_LOOP = auto()
    HELD_BY_COLLECTOR = auto()
    MEASURED_WAIT = auto()
    THREADS_BUSY = auto()
    ONLY_BOTTLENECK = auto()


@dataclass(frozen=True)
class Verdict:
    """The answer to "why is it slow?". `culprit` and `share` are None if the data cannot tell."""

    kind: VerdictKind
    culprit: Culprit | None = None
    share: float | None = None
    alarm: bool = False
    """Whether a wait holds requests up, as opposed to their own work."""
    notable: tuple[str, float] | None = None
    """Another cause that rules out an all-clear, and its share."""
    all_clear: bool = False
    """Whether it is known that no wait holds requests up."""
    overhead: tuple[str, float] | None = None
    """An activity such as `compression` that is behind much of the time, and its share."""

    @property
    def cause(self) -> str | None:
        return self.culprit.site.cause if self.culprit else None


class MeanLoopHold(NamedTuple):
    """How long some code holds the event loop on average, for a request or else for a call."""

    seconds: float
    is_per_request: bool


def find_verdict(traffic: Traffic) -> Verdict:
    evidence = traffic.causes or traffic.loop
    if traffic.warm_up_requests and evidence and evidence.requests < _MIN_REQUESTS:
        return Verdict(VerdictKind.ONLY_WARM_UP)
    return _diagnosed(traffic, traffic.causes) if traffic.causes else _undiagnosed(traffic)


def _diagnosed(traffic: Traffic, evidence: CauseEvidence) -> Verdict:
    mean, total = evidence.mean, evidence.mean.total
    if evidence.requests < _MIN_REQUESTS:
        return Verdict(VerdictKind.TOO_FEW_REQUESTS)
    if mean.seconds(UNKNOWN) >= total / 2:
        if total < MATERIAL_SECONDS:
            return Verdict(VerdictKind.TOO_QUICK_TO_DIVIDE)
        few = evidence.too_few_samples
        return Verdict(VerdictKind.TOO_FEW_SAMPLES if few else VerdictKind.MOSTLY_UNKNOWN)

    cause, alarm = _main_cause(mean)
    has_rare_stalls = traffic.loop and traffic.loop.rare_stalls
    if alarm and has_rare_stalls and cause in ("event_loop", "server_queue"):
        return Verdict(VerdictKind.RARE_STALLS)
    notable = _notable_cause(mean)
    verdict = Verdict(VerdictKind.WAIT, mean.culprit(cause), mean.seconds(cause) / total, alarm)
    verdict = replace(verdict, overhead=_overhead(mean, traffic.load))
    if alarm or notable == cause:
        return verdict
    if notable:
        verdict = replace(verdict, notable=(notable, mean.seconds(notable) / total))
    elif _sees_every_wait(traffic) and not verdict.overhead:
        verdict = replace(verdict, all_clear=True)
    if cause not in OWN_WORK or total < MATERIAL_SECONDS:
        return replace(verdict, kind=VerdictKind.QUICK)
    if cause != "awaiting" and is_material(evidence.own_loop_hold, total):
        return replace(verdict, kind=VerdictKind.OWN_WORK_ON_LOOP)
    return replace(verdict, kind=VerdictKind.OWN_WORK)


def _overhead(mean: CauseBreakdown, load: ServerLoad | None) -> tuple[str, float] | None:
    """Return the activity that is behind much of the time, unless the CPU clock rules it out."""
    if not (overhead := mean.overhead()) or overhead[1] < _OVERHEAD_SHARE:
        return None
    if overhead[0] != "thread_hops" or not (load and load.cores_used):
        return overhead
    # Samples overstate hops, since each releases the GIL that the sampler is waiting for. Hops are
    # mostly CPU time, so they take much longer than that only in a busy worker's queue.
    is_busy = load.cores_used > _BUSY_CPU_RATE * load.demand.setup.workers
    most_seconds = _MAX_HOP_TO_CPU_TIME * load.demand.by_resource().get(CPU, 0.0)
    return overhead if is_busy or overhead[1] * mean.total <= most_seconds else None


def _sees_every_wait(traffic: Traffic) -> bool:
    """A wait can hide before the app, after it in the kernel, or behind a future of the app's."""
    sites = traffic.causes.mean.by_site if traffic.causes else {}
    behind_futures = sum(seconds for site, seconds in sites.items() if site.activity == "future")
    return (
        any(each.part is SERVER_QUEUE for each in traffic.parts)
        and not (traffic.load and traffic.load.demand.setup.lacks_nodelay)
        and behind_futures < _NOTABLE_SHARE * traffic.mean
    )


def _main_cause(mean: CauseBreakdown) -> tuple[str, bool]:
    """Return the largest wait and True if the waits matter, and else the largest known cause."""
    if waits := {cause: seconds for cause, seconds in mean.by_cause.items() if cause in WAITS}:
        largest, seconds = next(iter(waits.items()))
        are_most = sum(waits.values()) > mean.total / 2 and seconds >= MATERIAL_SECONDS
        if are_most or is_material(seconds, mean.total):
            return largest, True
    return next(cause for cause in mean.by_cause if cause != UNKNOWN), False


def _notable_cause(mean: CauseBreakdown) -> str | None:
    """Return the largest wait if all waits together are notable, or else `UNKNOWN` if that is."""
    waits = [cause for cause in mean.by_cause if cause in WAITS]
    notable = _NOTABLE_SHARE * mean.total
    if sum(map(mean.seconds, waits)) >= max(notable, MATERIAL_SECONDS):
        return waits[0]
    return UNKNOWN if mean.seconds(UNKNOWN) >= notable else None


def _undiagnosed(traffic: Traffic) -> Verdict:
    """Judge by the measured waits and the signals that are always on."""
    total, loop = traffic.mean, traffic.loop
    parts = {each.part: each.self_time or 0.0 for each in traffic.parts if each.share is not None}
    waits = {phase.kind: parts.get(phase, 0.0) for phase in (*WAITS_BEFORE_APP, QUEUE)}
    if loop and loop.requests >= _MIN_REQUESTS and loop.was_held:
        if loop.rare_stalls:
            return Verdict(VerdictKind.RARE_STALLS)
        if loop.lag + waits["server_queue"] >= waits["proxy_queue"]:
            share = min(loop.lag / loop.app_seconds, 1.0)
            if loop.collector_holds_loop:
                return _alarm(VerdictKind.HELD_BY_COLLECTOR, "gc", share)
            return _alarm(VerdictKind.HELD_LOOP, "event_loop", share)
    longest = max(waits, key=waits.__getitem__)
    if (traffic.requests or 0) >= _MIN_REQUESTS and is_material(waits[longest], total):
        return _alarm(VerdictKind.MEASURED_WAIT, longest, waits[longest] / total)
    if loop and loop.waiting_for_threads and is_material(between_steps(traffic), total):
        return _alarm(VerdictKind.THREADS_BUSY, "thread_pool", None)
    return Verdict(VerdictKind.ONLY_BOTTLENECK)


def loop_hold(site: CauseSite, evidence: CauseEvidence) -> MeanLoopHold | None:
    if site.cause != "event_loop":
        return None
    if seconds := evidence.hold_by_route.get(site.route or ""):
        return MeanLoopHold(seconds, is_per_request=True)
    seconds = evidence.hold_by_step.get(site.step or "")
    return MeanLoopHold(seconds, is_per_request=False) if seconds else None


def between_steps(traffic: Traffic) -> float:
    """Return the mean request's time before and between steps, where it waits for a thread."""
    return sum(
        each.self_time or 0.0
        for each in traffic.parts
        if each.part in (BEFORE_STEPS, OUTSIDE_STEPS) and each.share is not None
    )


def _alarm(kind: VerdictKind, cause: str, share: float | None) -> Verdict:
    return Verdict(kind, Culprit(CauseSite(cause), dominates=False), share, alarm=True)
