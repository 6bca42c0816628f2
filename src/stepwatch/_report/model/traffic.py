"""What the report says about one model. Every source produces this, and every output shows it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._asgi.paths import is_health_check
from ..._core.self_time import ROUNDING
from ..findings.sizes import SizeEffect
from ..formatting import duration, milliseconds, number, percent, pluralize
from .causes import BEFORE_APP, HOW_TO_DIAGNOSE, MATERIAL_SECONDS, Blame, Evidence, Split, Verdict
from .history import History, Times
from .parts import BEFORE_STEPS, BODY, OUTSIDE_STEPS, Part, Phase, order, subject
from .request import LoggedRequest, Model, shown_model
from .timeline import Timeline

QUANTILES = (0.5, 0.95, 0.99)
COLUMNS = ("count", "mean", "p50", "p95", "p99")
FIRST_TOKEN, PER_TOKEN = "first token", "time per token"
OUTPUT_TIMES = ("first chunk", FIRST_TOKEN, PER_TOKEN)
OVERVIEW_COLUMNS = ("requests", *COLUMNS[1:], "share", "mostly")
ESTIMATES_NOTE = "~ marks a percentile estimated from buckets. Only logs explain the tail."
QUEUE_IN_STEPS_NOTE = (
    "Some queue time lies inside steps, and the source does not tell which. "
    "It counts towards their shares."
)
CAUSES_NOTE = "~ marks a cause that is estimated from samples."

_MAX_ROUTES = 10  # That are listed under a total.
# A scrape does not say in which order steps run, but these names do.
_STEP_ORDER = {"preprocess": -1, "decode_request": -1, "postprocess": 1, "encode_response": 1}
_OUTCOME_NOUNS = {"error": "error", "client_error": "client error", "cancelled": "cancellation"}
# The waits that lengthen whichever step they fall in.
_HIDDEN_WAITS = ("event_loop", "thread_pool", "gc", "gil", "cpu_wait")


class CauseRow(NamedTuple):
    """One cause's time in the mean request, and the code with most of it."""

    blame: Blame
    seconds: float
    share: float

    @property
    def estimated(self) -> bool:
        return self.blame.cause not in BEFORE_APP

    def cells(self) -> list[str]:
        """Return the text for its time and its share."""
        mark = "~" * self.estimated
        return [
            mark + milliseconds(self.seconds),
            mark * (self.share >= 0.005) + percent(self.share),
        ]


def cause_rows(split: Split | None) -> list[CauseRow]:
    """Return a row for each cause, largest first."""
    if split is None:
        return []
    causes = split.largest_first()
    return [CauseRow(split.culprit(c).blame, s, s / split.total) for c, s in causes]


@dataclass
class Row:
    """The figures of one part, or of the whole request. Times are in seconds; None is unknown."""

    part: Part
    count: int | None = None
    mean: float | None = None
    quantiles: tuple[float | None, ...] = (None, None, None)
    self_time: float | None = None
    """The time that the part adds to the average request, without the steps nested in it."""
    share: float | None = None
    estimated: bool = False
    """Whether the quantiles are interpolated within a scrape's buckets."""
    histogram: list[tuple[float, float, float]] = field(default_factory=list)
    """The bars of its chart, each with a lower bound, an upper bound and a count."""
    buckets: list[tuple[float, float, float]] = field(default_factory=list)
    """For a comparison: a scrape's finest buckets, in the same form. A total's lack its waits."""
    times: Times | None = None
    """For a comparison: a logged part's times."""

    @property
    def name(self) -> str:
        return str(self.part)

    def cells(self) -> list[str]:
        """Return the text for each of `COLUMNS`."""
        mark = "~" if self.estimated else ""
        quantiles = ["" if each is None else mark + milliseconds(each) for each in self.quantiles]
        return [f"{self.count:,}" if self.count else "", milliseconds(self.mean), *quantiles]


@dataclass
class Outputs:
    """How requests were streamed and batched. The rows are those of `OUTPUT_TIMES` that apply."""

    rows: list[Row] = field(default_factory=list)
    tokens: float = 0.0
    batches: float = 0.0
    batched_requests: float = 0.0

    def row(self, name: str) -> Row | None:
        return next((row for row in self.rows if row.part == name), None)

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of one stream that has the mean time per token."""
        row = self.row(PER_TOKEN)
        return 1 / row.mean if row and row.mean else None

    @property
    def mean_batch_size(self) -> float | None:
        return self.batched_requests / self.batches if self.batches else None

    def sentences(self) -> str:
        sentences = []
        if (first := self.row(FIRST_TOKEN)) and first.mean is not None:
            sentences.append(f"The first token takes {duration(first.mean)} on average.")
        tokens = pluralize(round(self.tokens), "token")
        if rate := self.tokens_per_second:
            sentences.append(f"A stream gives {number(rate)} tokens a second, of {tokens} in all.")
        elif self.tokens:
            sentences.append(f"The replies have {tokens} in all.")
        if size := self.mean_batch_size:
            sentences.append(f"The mean batch size is {number(size)}.")
        return " ".join(sentences)


@dataclass
class Tail:
    """Compares the slowest 1% of requests with those around the median."""

    median: float
    slowest: float
    parts: dict[Part, tuple[float, float]]
    """Each part's mean self time in the requests around the median, and in the slowest."""
    noun: str = "requests"
    """What the sentence calls the things compared."""
    verdict: Verdict | None = None
    size: SizeEffect | None = None
    """The value that explains it, if one does."""

    @property
    def cause(self) -> Part | None:
        """The part that grows the most, or None if the slowest requests are hardly slower."""
        if self.slowest <= 1.1 * self.median:
            return None
        return max(self.parts, key=lambda part: self.parts[part][1] - self.parts[part][0])

    def comparison(self) -> str:
        times = f"take {duration(self.slowest)}, against {duration(self.median)} at the median"
        if self.size and self.size.slowest_are_large:
            return f"The slowest 1% have {self.size.comparison()}, and {times}"
        return f"The slowest 1% of {self.noun} {times}"

    def sentence(self) -> str:
        if self.verdict and self.verdict.alarm:  # The part that grows may only be its victim.
            return self.verdict.sentence
        text = self.comparison()
        if self.cause is None:
            return f"{text}: there is no tail to explain."
        median, slowest = self.parts[self.cause]
        return f"{text}: {subject(self.cause)} adds the most, {duration(slowest - median)}."


@dataclass
class Summary:
    """One section of the report. A field is None if the source does not give it."""

    model: Model
    source: str
    requests: int | None = None
    outcomes: dict[str, int] | None = None
    total: Row | None = None
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tail: Tail | None = None
    slowest: list[LoggedRequest] = field(default_factory=list)
    inference: bool = True
    route: str | None = None
    """For requests with no model, or one with no name: their route, if they have only one."""
    routes: list[Row] = field(default_factory=list)
    """If they have several, those with the most time."""
    group: str | None = None
    """With --by, its requests' value of `grouped_by`."""
    grouped_by: str | None = None
    outputs: Outputs = field(default_factory=Outputs)
    timeline: Timeline | None = None
    evidence: Evidence | None = None
    """None if the source is not Stepwatch's own."""
    verdict: Verdict = field(default_factory=lambda: Verdict(""))
    history: History | None = None
    """Only for logs, and only if a comparison has asked for it."""

    def __post_init__(self) -> None:
        self.rows.sort(key=lambda row: (order(row.part), _STEP_ORDER.get(row.name, 0)))

    def compute_shares(self, mean_total: float, overlap: float = 0.0) -> None:
        """Set each row's share of the average request, or add a note on why there are none.

        Args:
            mean_total: The duration of the average request.
            overlap: By how much the rows' self times exceed it.
        """
        if overlap > 0.01 * mean_total:
            self.rows = [row for row in self.rows if row.part is not OUTSIDE_STEPS]
            self.notes.append(
                "The parts add up to more than the total, so some overlap or ran outside requests. "
                "This source does not tell which, so it gives no shares."
            )
        elif mean_total:
            for row in self.rows:
                if row.self_time is not None:
                    row.share = row.self_time / (mean_total + overlap)

    def add_remainder_and_shares(self, mean_total: float) -> None:
        """Add a row for the time that the other rows leave over, and then compute the shares."""
        remainder = mean_total - sum(row.self_time or 0.0 for row in self.rows)
        outside = remainder if remainder > ROUNDING else 0.0
        self.rows.append(Row(OUTSIDE_STEPS, mean=outside, self_time=outside))
        self.compute_shares(mean_total, overlap=max(-remainder, 0.0))

    def add_routes(self, rows: list[Row]) -> None:
        """Name the requests' one route, or list those with the most time."""
        if len(rows) == 1:
            self.route = rows[0].name or None
            return
        seconds = [(row.mean or 0.0) * (row.count or 0) for row in rows]
        whole = sum(seconds) or 1.0
        for row, time in zip(rows, seconds, strict=True):
            row.part, row.share = row.part or "(no route)", time / whole
        self.routes = sorted(rows, key=lambda row: -(row.share or 0.0))[:_MAX_ROUTES]

    @property
    def bottleneck(self) -> Row | None:
        """The row with the most self time. If the loop was held, only the step that held it."""
        if self.verdict.alarm and self.verdict.blame and self.verdict.cause == "event_loop":
            return next((row for row in self.rows if row.part == self.verdict.blame.step), None)
        timed = (row for row in self.rows if row.self_time)
        return max(timed, key=lambda row: row.self_time or 0.0, default=None)

    @property
    def seconds(self) -> float:
        """The time of all its requests together."""
        return (self.requests or 0) * ((self.total and self.total.mean) or 0.0)

    @property
    def explaining_value(self) -> str | None:
        return self.tail.size.name if self.tail and self.tail.size else None

    def rows_below_total(self) -> list[Row]:
        """Return the rows that are no parts of a request's time."""
        return self.outputs.rows + self.routes

    def causes(self) -> list[CauseRow]:
        return cause_rows(self.evidence.split if self.evidence else None)

    def tail_causes(self) -> list[CauseRow]:
        """Return what the slowest requests have more of than typical ones."""
        if not (self.evidence and self.evidence.typical_and_slowest):
            return []
        typical, slowest = self.evidence.typical_and_slowest
        return cause_rows(slowest.growth_over(typical))

    def title(self) -> str:
        if not self.inference:
            return self.route or "(requests with no model)"
        name, version = shown_model(self.model)
        words = [name or self.route or "(model not named)"]
        if version:
            words.append(f"version {version}")
        if self.group not in (None, self.route):
            words.append(f"{self.grouped_by} {self.group}")
        return ", ".join(words)

    def subtitle(self) -> str:
        """Return the counts and the source, as in "9 requests, 1 error, from JSON lines"."""
        counts = [] if self.requests is None else [pluralize(self.requests, "request")]
        if self.outcomes is not None:
            for outcome, noun in _OUTCOME_NOUNS.items():
                if outcome == "error" or self.outcomes.get(outcome):
                    counts.append(pluralize(self.outcomes.get(outcome, 0), noun))
        return ", ".join([*counts, f"from {self.source}"])

    def bottleneck_sentence(self) -> str:
        row = self.bottleneck
        has_hidden_wait = self.verdict.alarm and self.verdict.cause in _HIDDEN_WAITS
        if has_hidden_wait and self.verdict.cause == "event_loop":
            if row:
                return f"The bottleneck is {row.name}: it holds the event loop, so others wait."
            return "The event loop was held, so the steps' times do not show the bottleneck."
        if row is None:
            return "No time was recorded, so there is no bottleneck to name."
        time = duration(row.self_time or 0) + (" a request" if self.requests else " in all")
        if row.share is None:
            return f"The longest part is {subject(row.part)}: {time}, with whatever it holds."
        share = f"{percent(row.share)} of the time"
        if has_hidden_wait:
            return f"The longest part is {subject(row.part)}: {share}, {time}, with any wait in it."
        advice = row.part.advice if isinstance(row.part, Phase) else ""
        is_undiagnosed = self.evidence and not self.evidence.split
        if row.part in (BODY, BEFORE_STEPS, OUTSIDE_STEPS) and is_undiagnosed:
            advice += f" To see inside it, {HOW_TO_DIAGNOSE}."
        return f"The bottleneck is {subject(row.part)}: {share}, {time}. {advice.strip()}".strip()


def overview(summaries: list[Summary]) -> list[list[str]]:
    """Return each summary's title and `OVERVIEW_COLUMNS`. Shares are of the time in its source."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for summary in summaries:
        seconds[summary.source] += summary.seconds
    lines = []
    for summary in summaries:
        _, *times = (summary.total or Row("")).cells()
        share = summary.seconds / seconds[summary.source] if summary.seconds else None
        row, cause = summary.bottleneck, summary.verdict.cause
        requests = "" if summary.requests is None else f"{summary.requests:,}"
        title = summary.title() + f" ({summary.source})" * (len(seconds) > 1)
        lines.append([title, requests, *times, percent(share), cause or (row.name if row else "")])
    return lines


def common_notes(summaries: list[Summary]) -> list[str]:
    """Return the notes that several sections all have, which need to be said only once."""
    if len(summaries) < 2:
        return []
    return [note for note in summaries[0].notes if all(note in each.notes for each in summaries)]


def worth_showing(groups: list[Summary], models: list[Summary]) -> list[Summary]:
    """Return those groups of requests with no model that deserve a section beside `models`.

    With no models, that is all but quick health checks.
    """
    whole = sum(summary.seconds for summary in (*groups, *models))
    shown = []
    for group in groups:
        in_app = group.evidence.app_seconds if group.evidence else 0.0
        if is_health_check(group.route or "") and in_app < 2 * MATERIAL_SECONDS:
            continue
        is_cheap = group.seconds < MATERIAL_SECONDS * (group.requests or 0)
        if not models or (group.seconds > 0.05 * whole and not is_cheap):
            shown.append(group)
    return shown


def choose_source(
    candidates: dict[str, list[Summary]], *, note_equal_counts: bool = True
) -> tuple[str, list[str]]:
    """Choose one of several sources that may each have logged the same requests.

    The choice is the first that has at least 90% as many requests as any other.

    Args:
        candidates: One model's summaries by the source's name, from the most detailed source on.
        note_equal_counts: Whether to mention a source that has as many requests as the chosen one.

    Returns:
        The chosen source's name, and notes on what the other sources held.
    """
    counts = {
        source: sum(summary.requests or 0 for summary in summaries)
        for source, summaries in candidates.items()
    }
    chosen = next(name for name, count in counts.items() if count >= 0.9 * max(counts.values()))
    return chosen, [
        f"Left out, so that none counts twice: {pluralize(count, 'request')} in {source}."
        for source, count in counts.items()
        if count and source != chosen and (note_equal_counts or count != counts[chosen])
    ]
