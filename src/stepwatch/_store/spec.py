"""What a family of series is."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from .limits import Limit, Values

# Writers refuse larger values, so no total overflows and a reader can take infinity for damage.
LARGEST = 1e200


@dataclass(frozen=True)
class Spec:
    """A family of series. Each series is a row of doubles, its cells.

    | kind      | cells                                        | across processes        |
    |-----------|----------------------------------------------|-------------------------|
    | counter   | `width` totals                               | added, dead ones too    |
    | histogram | a count for each bound and +Inf; the sum     | added, dead ones too    |
    | pages     | `width` exponential buckets of a histogram   | added, dead ones too    |
    | sum, max  | the value                                    | over live ones          |
    | latest    | the time of the write; `width` values        | newest, dead ones too   |
    | earliest  | a Unix time, or 0 until it is set            | earliest, dead ones too |
    | index     | none: the label values are the store's notes | not combined            |

    Bucket counts are not cumulative and there is no cell for their total, so a reader that takes
    no lock still finds buckets and count in agreement.

    Attributes:
        group: Keeps apart families of one name.
        exponential: Whether a histogram also counts in exponential buckets, in a family of pages.
    """

    name: str
    kind: Literal["counter", "histogram", "pages", "sum", "max", "latest", "earliest", "index"]
    help: str = field(default="", compare=False)
    labels: Values = ()
    bounds: tuple[float, ...] = ()
    limits: tuple[Limit, ...] = field(default=(), compare=False)
    group: str = ""
    width: int = 1
    exponential: bool = False

    @property
    def is_cumulative(self) -> bool:
        """Whether this is a counter or a histogram."""
        return self.kind in ("counter", "histogram")

    @property
    def outlives_process(self) -> bool:
        """Whether a process's share still counts once the process is dead."""
        return self.kind not in ("sum", "max")

    @property
    def cells(self) -> int:
        """The number of doubles in each series."""
        if self.kind == "histogram":
            return len(self.bounds) + 2
        if self.kind == "index":
            return 0
        return self.width + (self.kind == "latest")


Snapshot = dict[Spec, dict[Values, list[float]]]
"""A copy of some families' cells, by label values."""


class Totals(Snapshot):
    """The numbers of a whole server.

    Attributes:
        live: The families that a running process writes to.
        has_pages: Whether the exponential buckets were read too.
    """

    def __init__(self, snapshot: Snapshot, live: Iterable[Spec], *, has_pages: bool) -> None:
        super().__init__(snapshot)
        self.live = set(live)
        self.has_pages = has_pages


DROPPED = Spec(
    "stepwatch_dropped_total",
    "counter",
    "What Stepwatch dropped, folded or failed at.",
    ("reason",),
)


def dropped(reason: str, count: float) -> Snapshot:
    """Return a snapshot that adds `count` to `stepwatch_dropped_total`. It is empty for 0."""
    return {DROPPED: {(reason,): [float(count)]}} if count else {}
