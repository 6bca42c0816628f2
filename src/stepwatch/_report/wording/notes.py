"""The sentence for each note, and the captions of tables and charts."""

from collections.abc import Callable

from ..formatting import clock_time, date_and_time, duration, pluralize
from ..model.notes import Caveat, Note
from .terms import HOW_TO_DIAGNOSE

SAMPLED_CAUSES = "~ marks a cause that is estimated from samples."
ESTIMATED_PERCENTILES = "~ marks a percentile estimated from buckets. Only logs explain the tail."
WATERFALLS = "A hatched bar has a length, but no known start."
FLAME_GRAPH = (
    "Width is time, and callers are above what they call. Under a wait for the loop, a thread or "
    "the interpreter lock is the code that held it."
)
DIFFERENTIAL_FLAME_GRAPH = (
    "Width is time in the mean request, on the side that has more of it. Callers are above what "
    "they call. A box has a color if a function in it has clearly changed."
)
SCATTER_PLOT = "Each dot is a request, or several that are alike."
INTERVALS = "A dot is the change in ms, and its bar the interval. The upright line is no change."
DRIFT = (
    "Intervals cover chance within these two runs. They cannot know of drift between runs: another "
    "machine, load, input or temperature. To see how large that is, compare two runs of one build."
)
NO_ORDER_IN_SCRAPE = (
    "A scrape does not keep the order of requests, so its intervals assume that neighbours are "
    "much alike. A log measures that, and can often show a smaller change."
)

# A function takes the note's facts, by name.
_SENTENCES: dict[Caveat, str | Callable[..., str]] = {
    Caveat.OTHER_SOURCE_LEFT_OUT: lambda requests, source: (
        f"Left out, so that none counts twice: {_requests(requests)} in {source}."
    ),
    Caveat.NOT_GROUPED: "--by splits only JSON lines, so these are shown whole.",
    Caveat.FOLDED_MODELS: "These are the models past the limit on names, together.",
    Caveat.FOLDED_GROUPS: "These are the groups past the limit on their number, together.",
    Caveat.FOLDED_STEPS: lambda name: f"Steps past the limit on names are counted as {name}.",
    Caveat.SHORTENED_REQUESTS: (
        "To save memory, some slow requests keep only their largest parts. "
        "--request shows a request whole."
    ),
    Caveat.HALVED: lambda requests: (
        f"The log is long, so percentiles and charts rest on a sample of {_requests(requests)}. "
        "Counts, means and the slowest requests are exact."
    ),
    Caveat.WARM_UP: lambda requests: (
        f"The verdict leaves out {_requests(requests)} that met a stall at the start of a worker's "
        "log, as when a model loads."
    ),
    Caveat.PARTLY_DIAGNOSED: lambda requests: (
        f"The causes are those of the {_requests(requests)} served with diagnosis on."
    ),
    Caveat.TOO_FEW_FOR_TAIL: lambda requests: (
        f"The tail is not shown: it is the slowest 1%, which takes at least {_requests(requests)}."
    ),
    Caveat.PARTS_OVERLAP: (
        "The parts add up to more than the total, so some overlap or ran outside requests. "
        "This source does not tell which, so it gives no shares."
    ),
    Caveat.QUEUE_IN_STEPS: (
        "Some queue time lies inside steps, and the source does not tell which. "
        "It counts towards their shares."
    ),
    Caveat.BATCHED_STEPS_UNKNOWN: (
        "A scrape does not tell which steps ran in batches, so it gives no shares."
    ),
    Caveat.BATCHED_STEPS_ESTIMATED: lambda steps, size: (
        f"The shares are estimates: {steps} ran once a batch, and counts for each of a batch's "
        f"{size:.1f} requests."
    ),
    Caveat.SERVER_WAIT_UNKNOWN: (
        "The wait before the server calls the app is unknown, so clients may wait longer. "
        "It can be measured only on Linux, for TCP."
    ),
    Caveat.SERVER_WAIT_SAMPLED: lambda measured, requests: (
        f"The wait at the server was measured for {measured:,.0f} of {_requests(requests)}, "
        "which stand for the rest."
    ),
    Caveat.PROXY_WAIT_PARTIAL: lambda measured, requests: (
        f"A proxy's wait is included for only {measured:,.0f} of {_requests(requests)}."
    ),
    Caveat.TOTAL_WITHOUT_PERCENTILES: (
        "The total has no percentiles: a scrape counts the waits before the app apart from it."
    ),
    Caveat.NO_TAIL_IN_SCRAPE: "Only logs explain the tail.",
    Caveat.STEPS_WITHOUT_REQUESTS: (
        "These steps ran outside requests, or in other models' requests."
    ),
    Caveat.WAITING_FOR_THREADS: lambda calls, pool: (
        f"{pluralize(int(calls), 'call')} waited for a thread of {pool}'s pool at the scrape."
    ),
    Caveat.LONG_COLLECTIONS: lambda pauses, over, total: (
        f"The garbage collector made {pluralize(int(pauses), 'pause')} of over {duration(over)}, "
        f"about {duration(total)} in all."
    ),
    Caveat.JUDGED_BY_RECENT: lambda requests, since, total: (
        f"The verdicts, causes and capacity rest on a sample of the {_requests(requests)} since "
        f"{clock_time(since)}, whose median is {duration(total.quantile(0.5))} and p99 "
        f"{duration(total.quantile(0.99))}. The counts and the steps cover the whole scrape."
    ),
    Caveat.ONLY_RECENT: lambda requests, since, total: (
        f"This is a sample of the {_requests(requests)} since {clock_time(since)}. A server keeps "
        "5 minutes. The slowest requests are exact, and other times are estimates."
    ),
    Caveat.KSERVE_ONLY_STEPS: (
        "These lines time only the steps. KServe logs an HTTP request's whole time in the "
        "kserve.io line that follows, so keep those too."
    ),
    Caveat.KSERVE_PARTLY_TIMED: lambda requests: (
        f"The total is only the steps' time for {_requests(requests)} with no kserve.io line, "
        "such as those over gRPC."
    ),
    Caveat.KSERVE_FAILURES: "KServe logs no steps for a failed request, so the times leave it out.",
    Caveat.KSERVE_SCRAPE: (
        "KServe counts no errors and times only its steps, so shares are of the steps' time."
    ),
    Caveat.TORCHSERVE_SCRAPE: (
        "TorchServe counts a failed request as taking no time, in these means."
    ),
    Caveat.LATEST_STEPS: lambda longest: (
        f"The steps' times are those of the latest call alone, in which {longest} took longest, so "
        "they have no share. For their means, declare the ts_handler_* metrics as histograms."
    ),
    Caveat.TORCHSERVE_ERRORS: (
        "Errors are the requests that have no latency line: they failed, or had not ended."
    ),
    Caveat.ONLY_HANDLER: "These times leave out TorchServe's queue, so clients may wait longer.",
    Caveat.ONLY_QUEUE: (
        "This is only the wait in TorchServe's queue, for requests whose model or other times "
        "these lines do not tell. Its console log and ts_log.log tell them."
    ),
    Caveat.TOTAL_OF_MEANS: (
        "The total is the mean queue plus the mean time in the handler. These lines do not link a "
        "request's two times, so it has no percentiles and no tail."
    ),
    Caveat.HANDLER_TIMERS: "The handler's own timers may measure anything, so have no share.",
    Caveat.HANDLER_SHOWN_APART: lambda source: (
        f"The handler's times in {source} cover other requests, so are shown apart."
    ),
    Caveat.SLOWEST_LACK_QUEUE: (
        "Only the handler's log has ids, so the slowest requests lack their queue."
    ),
    Caveat.ONLY_STEPS_COMPARED: (
        "A source times only its steps, so only the time in steps is compared."
    ),
    Caveat.DIFFERENT_EXTENTS: lambda before, after: (
        f"The sources do not time the same: '{before}' is compared with '{after}', because one of "
        "them has no steps."
    ),
    Caveat.WAITS_LEFT_OUT: (
        "Only one side has a wait before the app, so neither total includes any."
    ),
    Caveat.WAIT_MOVED: lambda side: (
        f"A blocked event loop kept requests outside the app {side}. On the other side that wait "
        "falls inside steps. The totals include it on both."
    ),
    Caveat.SLOW_SWINGS: lambda side, requests: (
        f"Times swing slowly on the {side} side, so its requests tell only as much as about "
        f"{requests:.0f} independent ones. A longer or steadier run would narrow the intervals."
    ),
    Caveat.STEPS_OVERLAP: "Steps overlap, so each counts with the steps inside it.",
    Caveat.STEPS_OF_ONE_SIDE: lambda steps: (
        "Left out, because only one of the sources has them: "
        f"{', '.join(steps[:5])}{', ...' if len(steps) > 5 else ''}."
    ),
    Caveat.CAUSES_ON_ONE_SIDE: f"To compare causes, {HOW_TO_DIAGNOSE}, on both sides.",
    Caveat.LOOP_NOT_SHOWN: (
        "A source does not show the event loop. If only one side blocks it, that side's requests "
        "also waited unseen, and only seem faster."
    ),
    Caveat.ONLY_MEANS: "A source has only means. Times are taken to vary by as much.",
}


def sentence(note: Note) -> str:
    text = _SENTENCES[note.caveat]
    return text if isinstance(text, str) else text(**note.facts)


def timeline(start: float, slot_seconds: float) -> str:
    return (
        f"In each {duration(slot_seconds)} from {date_and_time(start)}, by arrival. "
        "--since and --until show a part."
    )


def _requests(count: float) -> str:
    return pluralize(round(count), "request")
