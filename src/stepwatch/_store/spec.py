"""What a family of series is, and how its number of series is limited."""

from dataclasses import dataclass, field
from typing import Literal

OTHER = "_other"

# Writers refuse larger values, so no total overflows and a reader can take infinity for damage.
LARGEST = 1e200

Values = tuple[str, ...]


@dataclass(frozen=True)
class Limit:
    """At most `most` distinct combinations of values for `labels`.

    A combination in `spare` always has room. One that only begins with a spare entry keeps that
    beginning when it is folded.
    """

    labels: Values
    most: int
    spare: tuple[Values, ...] = ()


class Cap:
    """Applies a `Limit`: first come, first served. The caller holds a lock."""

    def __init__(self, limit: Limit) -> None:
        self.seen: set[Values] = set()
        self._most = limit.most
        self._spare = set(limit.spare)

    def admit(self, values: Values) -> Values:
        """Return `values` if they have room, and otherwise what they fold into."""
        if values in self.seen or values in self._spare:
            return values
        kept = next((n for n in range(len(values) - 1, 0, -1) if values[:n] in self._spare), 0)
        folded = values[:kept] + (OTHER,) * (len(values) - kept)
        if folded != values and len(self.seen) < self._most:
            self.seen.add(values)
            return values
        return folded


@dataclass(frozen=True)
class Spec:
    """A family of series. Each series is a row of doubles, its cells.

    | kind      | cells                                        | across processes        |
    |-----------|----------------------------------------------|-------------------------|
    | counter   | `width` totals                               | added, dead ones too    |
    | histogram | a count for each bound and +Inf; the sum     | added, dead ones too    |
    | sum, max  | the value                                    | over live ones          |
    | latest    | the Unix time of the write; `width` values   | newest, dead ones too   |

    Bucket counts are not cumulative and there is no cell for their total, so a reader that takes
    no lock still finds buckets and count in agreement. `group` keeps apart families of one name.
    """

    name: str
    kind: Literal["counter", "histogram", "sum", "max", "latest"]
    help: str = field(default="", compare=False)
    labels: Values = ()
    bounds: tuple[float, ...] = ()
    limits: tuple[Limit, ...] = field(default=(), compare=False)
    group: str = ""
    width: int = 1

    @property
    def cells(self) -> int:
        if self.kind == "histogram":
            return len(self.bounds) + 2
        return self.width + (self.kind == "latest")


Snapshot = dict[Spec, dict[Values, list[float]]]

DROPPED = Spec(
    "stepwatch_dropped_total",
    "counter",
    "What Stepwatch dropped, folded or failed at.",
    ("reason",),
)
