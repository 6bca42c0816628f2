"""Decides what holds a model's requests up, and says what to do about it."""

from ..formatting import duration, percent, pluralize
from ..model.causes import (
    ACTIVITIES,
    BEFORE_APP,
    HOW_TO_DIAGNOSE,
    MATERIAL_SECONDS,
    OWN_CAUSES,
    UNKNOWN,
    Blame,
    Culprit,
    Evidence,
    Split,
    Verdict,
    is_material,
)
from ..model.parts import BEFORE_STEPS, OUTSIDE_STEPS, PROXY_QUEUE, QUEUE, SERVER_QUEUE
from ..model.traffic import Summary, Tail
from .sizes import SizeEffect

_MIN_REQUESTS = 3
_MATERIAL_TAIL_SECONDS = 0.025
_NOTABLE_SHARE = 0.15  # A wait of this much raises no alarm, but rules out an all-clear.
_LONG_HOLD_SECONDS = 0.01  # Far more than a server and a framework need for one request.
_NEARLY_ALL = 0.8

_ADVICE = {
    "proxy_queue": "Raise the proxy's limit on connections to the app, or add workers or replicas.",
    "server_queue": "Nothing in the app is known to cause it. Check the server's limits on "
    "connections and whether workers were starting, or add workers.",
    "event_loop": "Run it in a thread, or make the endpoint a plain `def`.",
    "thread_pool": "Raise the pool's limit, give that code a pool of its own, or add workers.",
    "queue": "Add capacity, or speed up what the queue waits for.",
    "gc": "Call `gc.freeze()` once the model has loaded, or keep fewer objects alive.",
    "cpu_wait": "Use fewer threads (as with OMP_NUM_THREADS) or workers, raise the container's CPU "
    "limit, or move other processes away.",
    "gil": "Move that work to another process, or use more workers with fewer threads.",
    "running": "To be faster, make that code do less.",
    "blocked": "To be faster, look at the lock, I/O or device that it waits for.",
    "awaiting": "To be faster, look at what it awaits. If that is a lock or a semaphore, requests "
    "are queueing there.",
}
# FastAPI runs these on the loop even for a plain `def`, so the usual advice would not help.
_FASTAPI_ENCODERS = ("jsonable_encoder", "serialize_response")
# For the causes that point to other code than the request's own, what that code does.
_DEEDS = {"event_loop": "blocks it", "thread_pool": "holds the threads", "gil": "holds it"}


def add_verdicts(summaries: list[Summary]) -> list[Summary]:
    """Give each summary, and its tail, a verdict. Return the same list."""
    for summary in summaries:
        evidence = summary.evidence
        if summary.tail:
            summary.tail.verdict = _tail_verdict(summary.tail, evidence)
        if evidence and evidence.warm_up_requests and evidence.requests < _MIN_REQUESTS:
            summary.verdict = Verdict(
                "The data cannot tell why: the event loop stalled for the first requests, as it "
                "also does when a model loads. Send more."
            )
        elif evidence and evidence.split:
            summary.verdict = _diagnosed_verdict(summary, evidence, evidence.split)
        else:
            summary.verdict = _undiagnosed_verdict(summary, evidence)
    return summaries


def _diagnosed_verdict(summary: Summary, evidence: Evidence, split: Split) -> Verdict:
    total = split.total
    if evidence.requests < _MIN_REQUESTS:
        return Verdict(
            f"The data cannot tell why from {pluralize(evidence.requests, 'request')}. Send more."
        )
    has_tail = summary.tail and summary.tail.verdict and summary.tail.verdict.alarm
    all_clear = f"Nothing is holding {'most ' if has_tail else ''}requests up."
    if split.causes.get(UNKNOWN, 0.0) >= total / 2:
        if total < MATERIAL_SECONDS:
            return Verdict(f"Requests take {duration(total)}, too little to divide. {all_clear}")
        return Verdict(_cannot_tell(evidence))

    cause, alarm = _main_cause(split)
    if alarm and evidence.rare_stalls and cause in ("event_loop", "server_queue"):
        return _rare_stalls_verdict(evidence)
    culprit, share = split.culprit(cause), split.causes[cause] / total
    opening = _spent(cause, share)
    wait, waited = next(iter(_waits(split)), ("", 0.0))
    is_notable = waited >= max(_NOTABLE_SHARE * total, MATERIAL_SECONDS)
    closing = all_clear.replace("Nothing", "Nothing else")
    closing = f"{_spent(wait, waited / total)}." if is_notable else closing
    if alarm or (is_notable and wait == cause):
        sentence = _explain(opening, culprit, *_mean_hold(culprit.blame, evidence))
    elif cause not in OWN_CAUSES or total < MATERIAL_SECONDS:
        sentence = f"{opening}, but requests take only {duration(total)}. {all_clear}"
    elif cause != "awaiting" and is_material(evidence.own_loop_hold, total):
        sentence = (
            f"{opening}{_location(culprit)}. {closing} Each request also holds the event "
            f"loop for about {duration(evidence.own_loop_hold)}, which will stall the others under "
            f"load. {_ADVICE['event_loop']}"
        )
    else:
        sentence = f"{opening}{_location(culprit)}. {_ADVICE[cause]} {closing}"
    return Verdict(sentence, culprit.blame, share, alarm)


def _main_cause(split: Split) -> tuple[str, bool]:
    """Return the largest wait and True if the waits matter, and else the largest known cause."""
    waits = _waits(split)
    all_waits = sum(seconds for _, seconds in waits)
    if waits and (
        is_material(waits[0][1], split.total)
        or (all_waits > split.total / 2 and waits[0][1] >= MATERIAL_SECONDS)
    ):
        return waits[0][0], True
    return next(cause for cause, _ in split.largest_first() if cause != UNKNOWN), False


def _waits(split: Split) -> list[tuple[str, float]]:
    return [each for each in split.largest_first() if each[0] not in (*OWN_CAUSES, UNKNOWN)]


def _spent(cause: str, share: float, whole: str = "time") -> str:
    about = "" if cause in BEFORE_APP else "About "
    return f"{about}{percent(share)} of the {whole} is spent {ACTIVITIES[cause]}"


def _cannot_tell(evidence: Evidence) -> str:
    if evidence.too_few_samples:
        return "The data cannot tell why: too few requests were sampled. Send more."
    return (
        "The data cannot tell why: most of the time has no known cause. Sampling needs asyncio or "
        "uvloop, and a Python with the GIL."
    )


def _explain(opening: str, culprit: Culprit, hold: float = 0.0, per: str = "") -> str:
    """Follow `opening` with the code behind the cause, and with what to do."""
    blame, advice = culprit.blame, _ADVICE[culprit.blame.cause]
    if blame.cause == "gc" and blame.generation is not None:
        return f"{opening}, mostly for generation {blame.generation}. {advice}"
    if blame.cause not in _DEEDS:
        return f"{opening}{_location(culprit)}. {advice}"
    if not (blame.step or blame.function) and blame.route is None:
        return f"{opening}. This source does not tell which code {_DEEDS[blame.cause]}. {advice}"
    how_long = f", for about {duration(hold)} {per} on average" if hold else ""
    if not culprit.dominates and blame.route and hold >= _LONG_HOLD_SECONDS:
        return (
            f"{opening}. Several functions of `{blame.route}` block it{how_long}; the largest is "
            f"{_function(blame)}. Run them in a thread, or make the endpoint a plain `def`."
        )
    if not culprit.dominates:
        return (
            f"{opening}. No one function {_DEEDS[blame.cause]}; the largest is {_function(blame)}. "
            "The worker has more to do than it can, so add workers."
        )
    where = f", in {_function(blame)}" if blame.function else ""
    if blame.distinct_step:
        who = f"`{blame.step}`"
    elif blame.step:
        who, where = _function(blame), ""
    elif blame.route:
        who = f"`{blame.route}`"
    else:
        who = "Code outside any request" if blame.route == "" else "Other code"
    if blame.cause == "event_loop" and blame.route == "":
        advice = "Run it in a thread or another process."
    elif blame.cause == "event_loop" and blame.function in _FASTAPI_ENCODERS:
        advice = "Send less, or encode the reply yourself, in a thread, and return a `Response`."
    return f"{opening}. {who} {_DEEDS[blame.cause]}{where}{how_long}. {advice}"


def _mean_hold(blame: Blame, evidence: Evidence) -> tuple[float, str]:
    """Return how long the code holds the loop, and whether that is for a request or for a call."""
    if blame.cause != "event_loop":
        return 0.0, ""
    if seconds := evidence.hold_by_route.get(blame.route or ""):
        return seconds, "a request"
    return evidence.hold_by_step.get(blame.step or "", 0.0), "a call"


def _function(blame: Blame) -> str:
    return f"`{blame.function}`" + (f" ({blame.place()})" if blame.file else "")


def _location(culprit: Culprit) -> str:
    """Return text such as ", 60% of it in `forward` (model.py:41), in the step `predict`"."""
    blame = culprit.blame
    places = [f"in {_function(blame)}"] if blame.function else []
    if blame.distinct_step:
        places.append(f"in the step `{blame.step}`")
    part = f"{percent(culprit.share)} of it " if culprit.share < _NEARLY_ALL else ""
    return f", {part}{', '.join(places)}" if places else ""


def _rare_stalls_verdict(evidence: Evidence) -> Verdict:
    return Verdict(
        f"The event loop had {pluralize(evidence.rare_stalls, 'long stall')}, as when a model "
        "loads, and a scrape cannot tell when. Use --watch, or the JSON log, to judge the rest."
    )


def _undiagnosed_verdict(summary: Summary, evidence: Evidence | None) -> Verdict:
    """Judge by the measured waits and the signals that are always on."""
    total = (summary.total and summary.total.mean) or 0.0
    parts = {row.part: row.self_time or 0.0 for row in summary.rows if row.share is not None}
    waits = {phase.kind: parts.get(phase, 0.0) for phase in (PROXY_QUEUE, SERVER_QUEUE, QUEUE)}
    longest = max(waits, key=waits.__getitem__)
    if evidence and evidence.requests >= _MIN_REQUESTS and evidence.loop_was_held:
        if evidence.rare_stalls:
            return _rare_stalls_verdict(evidence)
        if evidence.loop_lag + waits["server_queue"] >= waits["proxy_queue"]:
            return _held_loop_verdict(evidence)
    if (summary.requests or 0) >= _MIN_REQUESTS and is_material(waits[longest], total):
        share = waits[longest] / total
        opening = f"{percent(share)} of the time is spent {ACTIVITIES[longest]}"
        return Verdict(f"{opening}. {_ADVICE[longest]}", Blame(longest), share, alarm=True)

    # A request waits for a thread before or between its steps.
    between_steps = parts.get(BEFORE_STEPS, 0.0) + parts.get(OUTSIDE_STEPS, 0.0)
    if evidence and evidence.waiting_for_threads and is_material(between_steps, total):
        sentence = (
            f"Work is waiting for a thread now, and {percent(between_steps / total)} of the time "
            "is outside steps. Raise the pool's limit, or add workers. To see which code holds the "
            f"threads, {HOW_TO_DIAGNOSE}."
        )
        return Verdict(sentence, Blame("thread_pool"), alarm=True)
    sentence = summary.bottleneck_sentence()
    if evidence and not evidence.has_lag:
        sentence += (
            " These lines do not show whether the event loop was held, which inflates a step that "
            "awaits. The server's /metrics and its JSON log do."
        )
    elif evidence and HOW_TO_DIAGNOSE not in sentence:
        sentence += f" To learn why, {HOW_TO_DIAGNOSE}."
    return Verdict(sentence)


def _held_loop_verdict(evidence: Evidence) -> Verdict:
    share = min(evidence.loop_lag / evidence.app_seconds, 1.0)
    opening = f"The event loop was held for {percent(share)} of the requests' time in the app"
    inflated = "Steps that await are inflated by that, and clients may wait longer than the total."
    if evidence.collector_holds_loop:
        sentence = f"{opening}, mostly by the garbage collector. {inflated} {_ADVICE['gc']}"
        return Verdict(f"{sentence} To be sure, {HOW_TO_DIAGNOSE}.", Blame("gc"), share, alarm=True)
    sentence = (
        f"{opening}, by blocking code, the collector or busy threads. {inflated} To see which, "
        f"{HOW_TO_DIAGNOSE}."
    )
    return Verdict(sentence, Blame("event_loop"), share, alarm=True)


def _tail_verdict(tail: Tail, evidence: Evidence | None) -> Verdict:
    """Name the value and the cause that add most to the slowest requests, over typical ones."""
    if evidence and evidence.typical_and_slowest:
        verdict = _diagnosed_tail_verdict(*evidence.typical_and_slowest, tail.size)
    else:
        verdict = _undiagnosed_tail_verdict(tail, evidence)
    if tail.size and tail.size.small_seconds:
        return verdict._replace(sentence=f"{verdict.sentence} {tail.size.waiting_sentence()}")
    return verdict


def _undiagnosed_tail_verdict(tail: Tail, evidence: Evidence | None) -> Verdict:
    if evidence is None or tail.cause is None:
        return Verdict(tail.sentence())
    lag = evidence.tail_loop_lag
    matters = evidence.loop_was_held or _is_material_to_tail(lag, tail.median)
    if matters and is_material(lag, evidence.tail_growth):
        share = lag / max(evidence.tail_growth, lag)
        sentence = (
            f"{tail.comparison()}. The event loop was held for {percent(share)} of the difference. "
            f"To see by what, {HOW_TO_DIAGNOSE}."
        )
        return Verdict(sentence, Blame("event_loop"), share, alarm=True)
    return Verdict(tail.sentence())


def _diagnosed_tail_verdict(typical: Split, slowest: Split, size: SizeEffect | None) -> Verdict:
    times = Tail(typical.total, slowest.total, {}, size=size).comparison()
    if slowest.total <= 1.1 * typical.total:
        return Verdict(f"{times}: there is no tail to explain.")
    growth = slowest.growth_over(typical)
    cause, seconds = growth.largest_first()[0]
    # Unknown time in typical requests may be of any cause, so the growth must be larger than it.
    if cause == UNKNOWN or seconds < typical.causes.get(UNKNOWN, 0.0):
        return Verdict(f"{times}. The data cannot tell why: too little of their time was sampled.")
    culprit, share = growth.culprit(cause), seconds / growth.total
    opening = f"{times}. {_spent(cause, share, 'difference')}"
    alarm = cause not in OWN_CAUSES and _is_material_to_tail(seconds, typical.total)
    if seconds < _MATERIAL_TAIL_SECONDS:
        sentence = f"{opening}."
    elif size and size.small_seconds and cause in ("queue", "server_queue", *OWN_CAUSES):
        sentence = f"{opening}{_location(culprit)}."  # The advice on sizes follows.
    else:
        sentence = _explain(opening, culprit)
    return Verdict(sentence, culprit.blame, share, alarm)


def _is_material_to_tail(added: float, median: float) -> bool:
    return added >= max(_MATERIAL_TAIL_SECONDS, median / 2)
