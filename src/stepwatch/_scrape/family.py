"""A family of series as a scrape shows it."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, compress, starmap
from math import fsum
from operator import add, itemgetter

from prometheus_client.core import Metric, Sample
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from .._store import Spec, Values

_LABELS = "\0"  # Marks where a series' labels go in a template.


def escape(text: str) -> str:
    """Escape a label's value."""
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _labels_text(names: Values, values: Values) -> str:
    return ",".join(starmap(_label_text, zip(names, values, strict=True)))


@lru_cache(maxsize=2**12)
def _label_text(name: str, value: str) -> str:
    return f'{name}="{escape(value)}"'


@dataclass
class Exponential:
    """A series' exponential buckets."""

    pages: list[tuple[int, list[float]]] = field(default_factory=list)
    """Counts of consecutive buckets, each with its first bucket's number. They may overlap."""

    def counts(self) -> tuple[int, list[float]]:
        """Return a bucket's number, and the counts of all buckets from that one on."""
        pages = sorted(self.pages, key=itemgetter(0))
        first = pages[0][0] if pages else 0
        counts: list[float] = []
        for bucket, cells in pages:
            if (gap := bucket - first - len(counts)) < 0:
                counts[gap:] = map(add, counts[gap:], cells)
            else:
                counts += [0.0] * gap
                counts += cells
        return first, counts

    def text(self) -> str:
        """Return each bucket that is not empty, with its count."""
        first, counts = self.counts()
        return "".join([f" {at}:{n:.0f}" for at, n in compress(enumerate(counts, first), counts)])


@dataclass
class Family:
    """`name` is exactly what is printed: a counter gets no `_total` added.

    A series is keyed by label names and values, because a server's processes may have different
    schemas. Its numbers are one value, or each bucket's own count and then the sum.
    """

    name: str
    type: str
    help: str
    bounds: tuple[float, ...] = ()
    series: dict[tuple[Values, Values], list[float]] = field(default_factory=dict)
    exemplars: dict[tuple[Values, Values], dict[int, Exemplar]] = field(default_factory=dict)
    exponential: dict[tuple[Values, Values], Exponential] | None = None
    """None unless it is a duration, and the scrape's format has a place for these."""

    replaces_others = False
    """Whether this family replaces another exporter's of the same name."""

    @classmethod
    def of(cls, spec: Spec) -> "Family":
        kind = spec.kind if spec.kind in ("counter", "histogram") else "gauge"
        return cls(spec.name, kind, spec.help, spec.bounds)

    def add(self, names: Values, values: Values, numbers: list[float]) -> None:
        """Add to a series. There are few parts and their order is fixed, so no total falls."""
        if (known := self.series.get((names, values))) is not None:
            numbers = list(map(fsum, zip(known, numbers, strict=True)))
        self.series[names, values] = numbers

    def sample_names(self) -> set[str]:
        suffixes = ("_bucket", "_count", "_sum") if self.type == "histogram" else ("",)
        return {self.name + suffix for suffix in suffixes}

    def names(self) -> set[str]:
        """Return the names that no other family may print."""
        return {self.name, *self.sample_names()}

    def text(self) -> str:
        """Return the family in the text format, version 0.0.4."""
        help_text = self.help.replace("\\", r"\\").replace("\n", r"\n")
        parts = [f"# HELP {self.name} {help_text}\n# TYPE {self.name} {self.type}\n"]
        # One template for all of a series' lines, filled in with one operation.
        template = "".join(
            f'{self.name}_bucket{{{_LABELS},le="{le}"}} %d.0\n' for le in self._bound_labels()
        )
        template += f"{self.name}_count{{{_LABELS}}} %d.0\n{self.name}_sum{{{_LABELS}}} %r\n"
        for (names, values), numbers in self.series.items():
            labels = _labels_text(names, values)
            if self.type == "histogram":
                counts = list(accumulate(numbers[:-1]))
                parts.append(
                    (template % (*counts, counts[-1], numbers[-1])).replace(_LABELS, labels)
                )
            elif labels:
                parts.append(f"{self.name}{{{labels}}} {numbers[0]!r}\n")
            else:
                parts.append(f"{self.name} {numbers[0]!r}\n")
        return "".join(parts)

    def exponential_text(self) -> str:
        """Return the exponential buckets as comments, for `stepwatch report`."""
        return "".join(
            f"# EXPONENTIAL 1 {self.name}{{{_labels_text(*key)}}}{each.text()}\n"
            for key, each in (self.exponential or {}).items()
        )

    def metric(self, taken: Container[str] = ()) -> Metric:
        """Return the family as prometheus-client's writers take it, with the same sample names.

        In OpenMetrics a counter `a_total` also claims `a`. If that is `taken`, or it has no
        `_total`, its type is unknown.
        """
        name, kind = self.name, self.type
        if kind == "counter":
            stem = name.removesuffix("_total")
            fits = stem != name and stem not in taken
            name, kind = (stem, kind) if fits else (name, "unknown")
        metric = Metric(name, self.help, kind)
        metric.samples = list(self._samples())
        return metric

    def _samples(self) -> Iterator[Sample]:
        les = self._bound_labels()
        for key, numbers in self.series.items():
            labels = dict(zip(*key, strict=True))
            if self.type != "histogram":
                yield Sample(self.name, labels, numbers[0])
                continue
            exemplars = self.exemplars.get(key, {})
            counts = list(accumulate(numbers[:-1]))
            for at, (le, count) in enumerate(zip(les, counts, strict=True)):
                bucket = {**labels, "le": le}
                yield Sample(f"{self.name}_bucket", bucket, count, None, exemplars.get(at))
            yield Sample(f"{self.name}_count", labels, counts[-1])
            yield Sample(f"{self.name}_sum", labels, numbers[-1])

    def _bound_labels(self) -> list[str]:
        return [*map(floatToGoString, self.bounds), "+Inf"]  # type: ignore[list-item,unused-ignore]


class MetricList:
    """Some metrics, as a prometheus-client collector."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics
