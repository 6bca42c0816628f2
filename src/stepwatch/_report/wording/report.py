"""The sentences for the report's findings."""

from ..findings import Findings
from ..findings.bottleneck import BottleneckKind
from ..findings.sizes import SizeEffect
from ..findings.tail import TailKind, TailVerdict
from ..findings.verdict import MeanLoopHold, VerdictKind, between_steps, loop_hold
from ..formatting import duration, number, percent, pluralize
from ..model import parts
from ..model.causes import BEFORE_APP, HELD_BY_OTHERS, CauseSite, Culprit
from ..model.request import FIRST_TOKEN
from ..model.traffic import MIN_REQUESTS_TO_EXPLAIN_TAIL, CauseEvidence, Extent, Outputs, Tail
from . import capacity
from .terms import ACTIVITY_WORDS, CAUSE_WORDS, HOW_TO_DIAGNOSE, function, pool, subject

_LONG_HOLD_SECONDS = 0.01  # Far more than a server and a framework need for one request.
_NEARLY_ALL = 0.8  # A function with less of a cause's time has its share of it stated.

_CANNOT_TELL = {
    VerdictKind.ONLY_WARM_UP: (
        "The data cannot tell why: the event loop stalled for the first requests, as it also does "
        "when a model loads. Send more."
    ),
    VerdictKind.TOO_FEW_SAMPLES: (
        "The data cannot tell why: too few requests were sampled. Send more."
    ),
    VerdictKind.MOSTLY_UNKNOWN: (
        "The data cannot tell why: most of the time has no known cause. Sampling needs asyncio or "
        "uvloop, and a Python with the GIL."
    ),
}
_PAUSED = (
    "the process was paused, as by SIGSTOP, a debugger or a frozen container. No code is to blame."
)
_DECLARE_THE_QUEUE = (
    "That is a future. The code that resolves it is not sampled, as in a process pool. If it is a "
    "batcher, declare the wait with `enqueue()` and its work with `batch()`, to see what it does."
)
_NAGLE = (
    "Connections lack TCP_NODELAY, so clients can wait about 40 ms longer than these times show "
    "(Nagle's algorithm). Set it on the server's sockets; with uvicorn, `--loop uvloop` does."
)
_ADVICE_BY_PHASE: dict[parts.Part, str] = {
    parts.BODY: "It holds the upload, and what the app does before it reads, such as a dependency.",
    parts.BEFORE_STEPS: "It holds parsing and the wait for a thread.",
    parts.QUEUE: "Add capacity, or speed up what it waits for.",
    parts.WORKER: "The handler's steps, in model_metrics.log or the scrape, may tell why.",
    parts.HANDLER: (
        "To see its steps, set handler: profile: true in the model's YAML, and give the report "
        "ts_log.log."
    ),
}
_LOOP_NOT_SHOWN = (
    "These lines do not show whether the event loop was held, which inflates a step that awaits. "
    "The server's /metrics and its JSON log do."
)


def verdict(findings: Findings) -> str:
    traffic, kind = findings.traffic, findings.verdict.kind
    if kind in _CANNOT_TELL:
        return _CANNOT_TELL[kind]
    if traffic.loop and kind is VerdictKind.RARE_STALLS:
        return (
            f"The event loop had {pluralize(traffic.loop.rare_stalls, 'long stall')}, as when a "
            "model loads, and a scrape cannot tell when. Use --watch, or the JSON log, to judge "
            "the rest."
        )
    if not traffic.causes:
        return _undiagnosed(findings)
    lacks_nodelay = traffic.load and traffic.load.demand.setup.lacks_nodelay
    return _join(_diagnosed(findings, traffic.causes), _NAGLE if lacks_nodelay else None)


def _diagnosed(findings: Findings, evidence: CauseEvidence) -> str:
    found, total = findings.verdict, duration(evidence.mean.total)
    if found.kind is VerdictKind.TOO_FEW_REQUESTS:
        requests = pluralize(evidence.requests, "request")
        return f"The data cannot tell why from {requests}. Send more."
    if found.kind is VerdictKind.TOO_QUICK_TO_DIVIDE:
        return f"Requests take {total}, too little to divide."
    assert found.culprit
    culprit, site = found.culprit, found.culprit.site
    if site.activity == "paused":
        return f"For about {percent(found.share)} of the time {_PAUSED}"
    opening = _spent_on(site, found.share)
    # Where only the tail raises an alarm, the fixes are for the tail.
    has_fixes = found.alarm or found.overhead or not (findings.tail and findings.tail.alarm)
    advice = _advice(site, findings if has_fixes else None)
    if found.overhead:
        activity, share = found.overhead
        where = f", in {function(site)}" if site.activity == activity and site.function else ""
        cost = f"{percent(share)} of the time is due to {ACTIVITY_WORDS[activity].noun}{where}"
        return f"{opening}. About {cost}. {advice}"
    if found.kind is VerdictKind.WAIT:
        return _join(_with_code(opening, culprit, loop_hold(site, evidence)), advice)
    if found.kind is VerdictKind.QUICK:
        return _join(f"{opening}, but requests take only {total}.", _closing(findings, "Nothing"))
    opening, closing = f"{opening}{_location(culprit)}.", _closing(findings, "Nothing else")
    if found.kind is VerdictKind.OWN_WORK_ON_LOOP:
        hold = (
            f"Each request also holds the event loop for about {duration(evidence.own_loop_hold)}, "
            "which will stall the others under load."
        )
        advice = _advice(CauseSite("event_loop"), findings if has_fixes else None)
        return _join(opening, closing, hold, advice)
    return _join(opening, _advice(site, None), closing)


def _advice(site: CauseSite, findings: Findings | None) -> str:
    """Return the best of the findings' fixes, or else what holds for any code."""
    if findings and findings.fixes:
        return capacity.fix(findings.fixes[0], findings.capacity)
    return _DECLARE_THE_QUEUE if site.activity == "future" else CAUSE_WORDS[site.cause].advice


def _join(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def _closing(findings: Findings, nothing: str) -> str:
    """Return the all-clear, which starts with `nothing`, the cause that rules it out, or ""."""
    if findings.verdict.notable:
        return f"{_spent(*findings.verdict.notable)}."
    if not findings.verdict.all_clear:
        return ""
    most = "most " if findings.tail and findings.tail.may_be_held_up else ""
    return f"{nothing} is holding {most}requests up."


def _undiagnosed(findings: Findings) -> str:
    traffic, found = findings.traffic, findings.verdict
    held = f"The event loop was held for {percent(found.share)} of the requests' time in the app"
    inflated = "Steps that await are inflated by that, and clients may wait longer than the total."
    match found.kind:
        case VerdictKind.HELD_BY_COLLECTOR:
            return (
                f"{held}, mostly by the garbage collector. {inflated} {CAUSE_WORDS['gc'].advice} "
                f"To be sure, {HOW_TO_DIAGNOSE}."
            )
        case VerdictKind.HELD_LOOP:
            return (
                f"{held}, by blocking code, the collector or busy threads. {inflated} To see "
                f"which, {HOW_TO_DIAGNOSE}."
            )
        case VerdictKind.MEASURED_WAIT if found.cause:
            words = CAUSE_WORDS[found.cause]
            return f"{percent(found.share)} of the time is spent {words.activity}. {words.advice}"
        case VerdictKind.THREADS_BUSY:
            share = percent(between_steps(traffic) / traffic.mean)
            return (
                f"Work is waiting for a thread now, and {share} of the time is outside steps. "
                f"{CAUSE_WORDS['thread_pool'].advice} To see which code holds the threads, "
                f"{HOW_TO_DIAGNOSE}."
            )
    sentence = bottleneck(findings)
    if traffic.source.can_diagnose and not traffic.source.shows_loop_lag:
        return f"{sentence} {_LOOP_NOT_SHOWN}"
    if traffic.loop and not _bottleneck_needs_diagnosis(findings):
        return f"{sentence} To learn why, {HOW_TO_DIAGNOSE}."
    return sentence


def _spent(cause: str, share: float | None, whole: str = "time") -> str:
    about = "" if cause in BEFORE_APP else "About "
    return f"{about}{percent(share)} of the {whole} is spent {CAUSE_WORDS[cause].activity}"


def _spent_on(site: CauseSite, share: float | None, whole: str = "time") -> str:
    """Like `_spent`, but name the resource or the batcher where the site has one."""
    about = f"About {percent(share)} of the {whole} is spent"
    if site.activity == "batcher":
        return f"{about} in the queue of a batcher of the app's"
    if (resource := site.resource) is None:
        return _spent(site.cause, share, whole)
    return f"{about} waiting for a {pool(resource.kind, resource.slots)}, in {function(resource)}"


def _with_code(opening: str, culprit: Culprit, hold: MeanLoopHold | None = None) -> str:
    site = culprit.site
    if site.cause == "gc" and site.generation is not None:
        return f"{opening}, mostly for generation {site.generation}."
    if site.activity == "batcher" and site.function:
        return f"{opening}, which is busy in {function(site)}."
    if site.cause not in HELD_BY_OTHERS:
        return f"{opening}{_location(culprit)}."
    return f"{opening}. {_holder(culprit, hold)}."


def _holder(culprit: Culprit, hold: MeanLoopHold | None) -> str:
    """Say which code holds the loop, the threads, the interpreter lock or a resource."""
    site, deed = culprit.site, CAUSE_WORDS[culprit.site.cause].deed
    if not site.names_code:
        return (
            "Its holder is not known"
            if site.resource
            else f"This source does not tell which code {deed}"
        )
    how_long = ""
    if hold:
        unit = "request" if hold.is_per_request else "call"
        how_long = f", for about {duration(hold.seconds)} a {unit} on average"
    if not culprit.dominates:
        if site.route and hold and hold.seconds >= _LONG_HOLD_SECONDS:
            several = f"Several functions of `{site.route}` block it"
            return f"{several}{how_long}; the largest is {function(site)}"
        return f"No one function {deed}; the largest is {function(site)}"
    where = f", in {function(site)}" if site.function else ""
    if site.distinct_step:
        who = f"`{site.step}`"
    elif site.step:
        who, where = function(site), ""
    elif site.route:
        who = f"`{site.route}`"
    elif site.activity:
        who = "The server's own work"
    else:
        who = "Code outside any request" if site.route == "" else "Other code"
    return f"{who} {deed}{where}{how_long}"


def _location(culprit: Culprit) -> str:
    """Return text such as ", 60% of it in `forward` (model.py:41), in the step `predict`"."""
    site = culprit.site
    places = [f"in {function(site)}"] if site.function else []
    if site.distinct_step:
        places.append(f"in the step `{site.step}`")
    part = f"{percent(culprit.share)} of it " if culprit.share < _NEARLY_ALL else ""
    return f", {part}{', '.join(places)}" if places else ""


def bottleneck(findings: Findings) -> str:
    kind, figures = findings.bottleneck
    if kind is BottleneckKind.HIDDEN_BY_LOOP:
        return "The event loop was held, so the steps' times do not show the bottleneck."
    if kind is BottleneckKind.NO_STEPS:
        return "No steps are timed, so there is no bottleneck to name."
    if figures is None:
        return "No request's time was recorded, so there is no bottleneck to name."
    name, share = subject(figures.part), f"{percent(figures.share)} of the time"
    time = duration(figures.self_time or 0.0)
    time += " a request" if findings.traffic.requests else " in all"
    match kind:
        case BottleneckKind.HOLDS_LOOP:
            return f"The bottleneck is {name}: it holds the event loop, so others wait."
        case BottleneckKind.LONGEST_WITH_NESTED_STEPS:
            return f"The longest part is {name}: {time}, with whatever it holds."
        case BottleneckKind.LONGEST_WITH_WAITS:
            return f"The longest part is {name}: {share}, {time}, with any wait in it."
    sentences = [f"The bottleneck is {name}: {share}, {time}.", _ADVICE_BY_PHASE.get(figures.part)]
    if _bottleneck_needs_diagnosis(findings):
        sentences.append(f"To see inside it, {HOW_TO_DIAGNOSE}.")
    return _join(*sentences)


def _bottleneck_needs_diagnosis(findings: Findings) -> bool:
    traffic, found = findings.traffic, findings.bottleneck
    return (
        found.kind is BottleneckKind.LARGEST_SHARE
        and found.part in (parts.BODY, parts.BEFORE_STEPS, parts.OUTSIDE_STEPS)
        and traffic.source.can_diagnose
        and not traffic.causes
    )


def tail_verdict(found: TailVerdict, findings: Findings) -> str:
    """Only one verdict gives advice on a wait, so that the report cannot contradict itself."""
    sentence = _tail_cause(found, findings)
    if not (found.size and found.size.small_seconds):
        return sentence
    behind, alone = map(duration, found.size.small_seconds)
    return (
        f"{sentence} Small requests wait behind large ones, whose `{found.size.name}` is "
        f"{number(found.size.threshold)} or more: on average they take {behind} when they meet "
        f"one, and {alone} otherwise. Give large requests a queue or workers of their own, or "
        "split them."
    )


def _tail_cause(found: TailVerdict, findings: Findings) -> str:
    times = _tail_times(found.tail, found.size)
    match found.kind:
        case TailKind.NO_TAIL:
            return f"{times}: there is no tail to explain."
        case TailKind.TOO_FEW_REQUESTS if found.size:
            return f"{times}."
        case TailKind.TOO_FEW_REQUESTS:
            needed = pluralize(MIN_REQUESTS_TO_EXPLAIN_TAIL, "request")
            return f"{times}. They are too few to tell why: that takes a log of {needed}."
        case TailKind.ONLY_PART:
            return tail_by_part(found, found.tail, findings)
        case TailKind.TOO_FEW_SAMPLES:
            return f"{times}. The data cannot tell why: too little of their time was sampled."
        case TailKind.HELD_LOOP:
            return (
                f"{times}. The event loop was held for {percent(found.share)} of the difference. "
                f"To see by what, {HOW_TO_DIAGNOSE}."
            )
    assert found.culprit
    site = found.culprit.site
    if site.activity == "paused":
        return f"{times}. For {percent(found.share)} of the difference {_PAUSED}"
    opening = f"{times}. {_spent_on(site, found.share, 'difference')}"
    if found.kind is TailKind.SMALL_CAUSE:
        return f"{opening}."
    if found.kind is TailKind.BEHIND_LARGE_REQUESTS:
        return f"{opening}{_location(found.culprit)}."
    advice = _advice(site, findings if found.alarm else None)
    return _join(_with_code(opening, found.culprit), None if findings.verdict.alarm else advice)


def tail_by_part(found: TailVerdict, tail: Tail, findings: Findings) -> str:
    """Name the part that grows the most, unless that may only be the victim of a wait."""
    if found.alarm or found.kind is TailKind.TOO_FEW_REQUESTS:
        return tail_verdict(found, findings)
    times = _tail_times(tail, found.size)
    if found.part is None:
        return f"{times}: there is no tail to explain."
    typical, slowest = tail.parts[found.part]
    return f"{times}: {subject(found.part)} adds the most, {duration(slowest - typical)}."


def _tail_times(tail: Tail, size: SizeEffect | None) -> str:
    times = f"take {duration(tail.slowest)}, against {duration(tail.typical)} at the median"
    slowest = "After start-up, the slowest 1%" if tail.leaves_out_warm_up else "The slowest 1%"
    if not (size and size.slowest_are_large):
        noun = "handler calls" if tail.extent is Extent.HANDLER else "requests"
        return f"{slowest} of {noun} {times}"
    how_much = "more"
    if size.median > 0:
        ratio = size.slowest / size.median
        how_much = f"{ratio:,.0f} times the" if ratio >= 9.95 else f"{ratio:.2g} times the"
    values = f"{number(size.slowest)} against {number(size.median)}"
    return f"{slowest} have {how_much} `{size.name}` ({values}), and {times}"


def outputs(found: Outputs) -> str:
    sentences = []
    if first_token := found.times.get(FIRST_TOKEN):
        sentences.append(f"The first token takes {duration(first_token.mean)} on average.")
    tokens = pluralize(round(found.tokens), "token")
    if rate := found.tokens_per_second:
        sentences.append(f"A stream gives {number(rate)} tokens a second, of {tokens} in all.")
    elif found.tokens:
        sentences.append(f"The replies have {tokens} in all.")
    if size := found.mean_batch_size:
        sentences.append(f"The mean batch size is {number(size)}.")
    return " ".join(sentences)
