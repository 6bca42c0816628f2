"""What the report says of one model, whatever the source and the output."""

from dataclasses import dataclass, field
from typing import Any

from .request import BEFORE, BODY, OUTSIDE, QUEUE, WORKER, Request, position
from .text import counted, duration, milliseconds, percent

QUANTILES = (0.5, 0.95, 0.99)
COLUMNS = ("count", "mean", "p50", "p95", "p99")
ESTIMATES = (
    "~ marks an estimate from histogram buckets. Logs give closer figures, and explain the tail."
)
_PARTS = {  # the kind in JSON, the subject of a sentence, and what to look at
    BODY: ("body", "reading the request body", " Look at the size of uploads, and the network."),
    BEFORE: ("before_steps", "the time before the first step", " It holds parsing and the wait "
             "for a thread."),
    QUEUE: ("queue", "the queue", " Add capacity, or speed up what it waits for."),
    WORKER: ("worker", "the worker", " Its model_metrics.log may tell which step."),
    OUTSIDE: ("outside", "the time outside any step", " Time more of the code as steps."),
}  # fmt: skip
_ORDER = {"preprocess": -1, "decode_request": -1, "postprocess": 1, "encode_response": 1}
_OUTCOMES = {"error": "error", "client_error": "client error", "cancelled": "cancellation"}


@dataclass
class Row:
    """A step, another part of a request, or the whole. Times are in seconds; None is unknown."""

    name: str
    count: int | None
    mean: float | None
    quantiles: tuple[float | None, ...] = (None, None, None)
    own: float | None = None
    """The time that it adds to the average request."""
    share: float | None = None
    estimated: bool = False
    histogram: list[tuple[float, float, float]] = field(default_factory=list)  # from, to, count

    def cells(self) -> list[str]:
        """Return the text under `COLUMNS`."""
        mark = "~" * self.estimated
        quantiles = ["" if each is None else mark + milliseconds(each) for each in self.quantiles]
        return [f"{self.count:,}" if self.count else "", milliseconds(self.mean), *quantiles]

    def json(self) -> dict[str, Any]:
        times = zip(COLUMNS[1:], (self.mean, *self.quantiles), strict=True)
        return {
            "count": self.count,
            **{f"{name}_seconds": seconds for name, seconds in times},
            "estimated": self.estimated,
        }


@dataclass
class Tail:
    """The mean total, and each part's mean own time, of typical and of the slowest requests."""

    median: float
    slowest: float
    parts: dict[str, tuple[float, float]]
    of: str = "requests"

    @property
    def cause(self) -> str | None:
        if self.slowest <= 1.1 * self.median:
            return None
        return max(self.parts, key=lambda name: self.parts[name][1] - self.parts[name][0])

    def sentence(self) -> str:
        text = (
            f"The slowest 1% of {self.of} take {duration(self.slowest)}, "
            f"against {duration(self.median)} at the median"
        )
        if self.cause is None:
            return f"{text}: there is no tail to explain."
        usual, slow = self.parts[self.cause]
        return f"{text}: {_subject(self.cause)} adds the most, {duration(slow - usual)}."


@dataclass
class Summary:
    model: tuple[str, str]  # Either is empty if the source does not tell it.
    source: str
    requests: int | None
    outcomes: dict[str, int] | None
    total: Row | None
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    tail: Tail | None = None
    slowest: list[Request] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rows.sort(key=lambda row: (position(row.name), _ORDER.get(row.name, 0)))

    def share_out(self, whole: float, excess: float) -> None:
        """Give each row its share of the average request, unless too much would count twice."""
        if excess > 0.01 * whole:
            self.rows = [row for row in self.rows if row.name != OUTSIDE]
            self.notes.append(
                "The parts add up to more than the total, so some overlap or ran outside requests. "
                "This source does not tell which, so it gives no shares."
            )
        elif whole:
            for row in self.rows:
                row.share = None if row.own is None else row.own / (whole + max(excess, 0.0))

    @property
    def bottleneck(self) -> Row | None:
        return max((row for row in self.rows if row.own), key=lambda r: r.own or 0, default=None)

    def title(self) -> str:
        name, version = self.model
        return (name or "(model not named)") + (f", version {version}" if version else "")

    def traffic(self) -> str:
        counts = [] if self.requests is None else [counted(self.requests, "request")]
        if self.outcomes is not None:
            for outcome, noun in _OUTCOMES.items():
                if outcome == "error" or self.outcomes.get(outcome):
                    counts.append(counted(self.outcomes.get(outcome, 0), noun))
        return ", ".join([*counts, f"from {self.source}"])

    def verdict(self) -> str:
        row = self.bottleneck
        if row is None:
            return "No time was recorded, so there is no bottleneck to name."
        each = duration(row.own or 0) + (" a request" if self.requests else " in all")
        if row.share is None:
            return f"The longest part is {_subject(row.name)}: {each}, with whatever it holds."
        advice = _PARTS[row.name][2] if row.name in _PARTS else ""
        share = f"{percent(row.share)} of the time"
        return f"The bottleneck is {_subject(row.name)}: {share}, {each}.{advice}"

    def json(self) -> dict[str, Any]:
        tail, bottleneck = self.tail, self.bottleneck
        return {
            "model_name": self.model[0] or None,
            "model_version": self.model[1] or None,
            "source": self.source,
            "requests": self.requests,
            "errors": None if self.outcomes is None else self.outcomes.get("error", 0),
            "outcomes": self.outcomes,
            "total": self.total and {"name": self.total.name, **self.total.json()},
            "parts": [{**_named(row.name), **row.json(), "share": row.share} for row in self.rows],
            "bottleneck": bottleneck and {**_named(bottleneck.name), "sentence": self.verdict()},
            "tail": tail
            and {
                "cause": tail.cause,
                "sentence": tail.sentence(),
                "median_seconds": tail.median,
                "slowest_seconds": tail.slowest,
                "parts": [
                    {**_named(name), "median_seconds": usual, "slowest_seconds": slow}
                    for name, (usual, slow) in tail.parts.items()
                ],
            },
            "slowest": list(map(request_json, self.slowest)),
            "notes": self.notes,
        }


def request_json(request: Request) -> dict[str, Any]:
    return {
        "request_id": request.id,
        "model_name": request.model[0] or None,
        "model_version": request.model[1] or None,
        "outcome": request.outcome,
        "total_seconds": request.total,
        "parts": [
            {**_named(name), "start_seconds": start, "duration_seconds": seconds, "depth": depth}
            for name, seconds, start, depth in request.spans()
        ],
    }


def _named(name: str) -> dict[str, str]:
    return {"name": name, "kind": _PARTS[name][0] if name in _PARTS else "step"}


def _subject(name: str) -> str:
    return _PARTS[name][1] if name in _PARTS else name
