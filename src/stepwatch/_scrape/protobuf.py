"""Writes Prometheus's protobuf format, which is the only one that carries native histograms.

The field numbers are those of `io.prometheus.client.MetricFamily` and the messages inside it.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate, chain
from operator import sub, truth

from prometheus_client.core import Metric, Sample
from prometheus_client.samples import Exemplar

from .._store import histograms
from .family import Exponential, Family

# Each type's number, and the field of a `Metric` message that holds a value of that type.
_TYPES = {"counter": (0, 3), "gauge": (1, 2), "summary": (2, 4), "unknown": (3, 5)}
_TYPES |= {"histogram": (4, 7), "info": _TYPES["gauge"], "stateset": _TYPES["gauge"]}
_pack_double = struct.Struct("<d").pack
_GAP_AND_RUN = re.compile(b"\0*\1+")


def our_family(family: Family, additions: Metric | None, *, utf8_names: bool) -> bytes:
    """Return one of our families, followed by the app's series of the same name."""
    series = []
    bounds = [*map(_pack_double, family.bounds), _pack_double(float("inf"))]
    for key, numbers in family.series.items():
        if family.type == "histogram":
            counts, native = list(accumulate(numbers[:-1])), b""
            if family.exponential is not None:
                first, native_counts = family.exponential.get(key, Exponential()).counts()
                counts = _with_total(counts, sum(native_counts))
                native = _native_buckets(first, native_counts)
            value = _classic_buckets(bounds, counts, family.exemplars.get(key, {}))
            value += _integer(1, counts[-1]) + _double(2, numbers[-1]) + native
        else:
            value = _double(1, numbers[0])
        series.append(_series(family.type, zip(*key, strict=True), value))
    if additions:
        series += _app_series(additions, utf8_names).get((family.name, family.type), ())
    return _family(family.name, family.help, family.type, series)


def app_family(metric: Metric, *, utf8_names: bool) -> bytes:
    """Return a prometheus-client metric, such that its series are those of the text format."""
    return b"".join(
        _family(name if utf8_names else _escaped(name, ":"), metric.documentation, kind, series)
        for (name, kind), series in _app_series(metric, utf8_names).items()
    )


def _app_series(metric: Metric, utf8_names: bool) -> dict[tuple[str, str], list[bytes]]:
    """Return `Metric` messages by their family's name and type.

    A sample that has no field in its type's message, such as `_created`, is a family of its own.
    """
    part, suffixes = {
        "histogram": ("le", ("_bucket", "_count", "_sum")),
        "summary": ("quantile", ("", "_count", "_sum")),
    }.get(metric.type, ("", ()))
    grouped: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[Sample]] = {}
    for sample in metric.samples:
        name, kind, labels = sample.name, metric.type, dict(sample.labels)
        if name.removeprefix(metric.name) in suffixes:
            name = metric.name
            labels.pop(part, None)
        elif suffixes or kind == "gaugehistogram" or name == f"{metric.name}_created":
            kind = "gauge"
        grouped.setdefault((name, kind, tuple(sorted(labels.items()))), []).append(sample)

    families: dict[tuple[str, str], list[bytes]] = {}
    for (name, kind, pairs), samples in grouped.items():
        first = samples[0]
        if kind in ("histogram", "summary"):
            value = _distribution(name, part, samples)
        else:
            value = _double(1, first.value) + _exemplar(2, first.exemplar, kind == "counter")
        named = [(label if utf8_names else _escaped(label), text) for label, text in pairs]
        time = _integer(6, float(first.timestamp) * 1000) if first.timestamp else b""
        families.setdefault((name, kind), []).append(_series(kind, named, value, time))
    return families


def _distribution(name: str, part: str, samples: list[Sample]) -> bytes:
    """Return a `Histogram` or a `Summary` message. Their counts and sums have the same fields."""
    totals = {each.name: each.value for each in samples if part not in each.labels}
    parts = sorted(
        (each for each in samples if part in each.labels), key=lambda each: float(each.labels[part])
    )
    limits = [float(each.labels[part]) for each in parts]
    if part == "le":
        exemplars = {at: each.exemplar for at, each in enumerate(parts) if each.exemplar}
        counts = [each.value for each in parts]
        body = _classic_buckets([*map(_pack_double, limits)], counts, exemplars)
        # prometheus-client leaves `_count` out of a histogram that has no `_sum`.
        totals.setdefault(f"{name}_count", counts[-1] if counts else 0)
    else:
        pairs = zip(limits, parts, strict=True)
        body = b"".join(_message(3, _double(1, at) + _double(2, each.value)) for at, each in pairs)
    count, total = totals.get(f"{name}_count", 0), totals.get(f"{name}_sum", 0)
    return _integer(1, count) + _double(2, total) + body


def _escaped(name: str, also_allowed: str = "") -> str:
    return re.sub(rf"^[0-9]|[^A-Za-z0-9_{also_allowed}]", "_", name)


def _family(name: str, help: str, kind: str, series: list[bytes]) -> bytes:
    if not series:
        return b""
    body = b"".join([_text(1, name), _text(2, help), _integer(3, _TYPES[kind][0]), *series])
    return _varint(len(body)) + body


def _series(kind: str, labels: Iterable[tuple[str, str]], value: bytes, time: bytes = b"") -> bytes:
    return _message(4, b"".join([*map(_label, labels), _message(_TYPES[kind][1], value), time]))


def _classic_buckets(
    bounds: list[bytes], counts: list[float], exemplars: Mapping[int, Exemplar]
) -> bytes:
    starts, ends = [*map(_bucket_up_to_bound, counts)], list(bounds)
    for at, exemplar in exemplars.items():
        body = _integer(1, counts[at]) + b"\x11" + bounds[at] + _exemplar(3, exemplar)
        starts[at], ends[at] = _message(3, body), b""
    return b"".join(chain.from_iterable(zip(starts, ends, strict=True)))


@lru_cache(maxsize=2**12)
def _bucket_up_to_bound(count: float) -> bytes:
    """Return a `Bucket` field without its last eight bytes, which are the upper bound."""
    return _message(3, _integer(1, count) + _double(2, 0))[:-8]


def _with_total(cumulative_counts: list[float], total: float) -> list[float]:
    """Return classic buckets whose `+Inf` bucket has the total of the native ones.

    A message has one count for both kinds, and Prometheus can reject it if either disagrees. They
    do when a worker was between counting a value in one kind and in the other. If neither argument
    falls from one scrape to the next, no result does, so Prometheus sees no restart.
    """
    return [*(min(count, total) for count in cumulative_counts[:-1]), total]


def _native_buckets(first: int, counts: list[float]) -> bytes:
    zero_count = 0.0
    if first == histograms.ZERO_BUCKET:
        first, zero_count = first + 1, counts.pop(0)
    # A span is a run of buckets in use. It has its distance from the one before, and its length.
    runs = _GAP_AND_RUN.findall(bytes(map(truth, counts)).rstrip(b"\0"))
    spans = [*map(_span, runs[:1], [first]), *map(_span, runs[1:])]
    in_use = list(filter(None, counts))
    changes = map(sub, in_use, [0.0, *in_use])
    return b"".join(
        [
            _SCHEMA_AND_THRESHOLD,
            _integer(7, zero_count),
            *spans,
            _message(13, b"".join(map(_signed, changes))) if in_use else b"",
        ]
    )


@lru_cache(maxsize=2**12)
def _span(run: bytes, extra_offset: int = 0) -> bytes:
    """`run` has a 0 for each empty bucket before the span, and a 1 for each bucket in it."""
    return _message(12, b"\x08" + _signed(run.count(0) + extra_offset) + _integer(2, run.count(1)))


def _exemplar(field: int, exemplar: Exemplar | None, allowed: bool = True) -> bytes:
    if not (exemplar and allowed):
        return b""
    body = b"".join(map(_label, exemplar.labels.items())) + _double(2, exemplar.value)
    if exemplar.timestamp is not None:
        seconds, milliseconds = divmod(round(float(exemplar.timestamp) * 1000), 1000)
        body += _message(3, _integer(1, seconds) + _integer(2, milliseconds * 10**6))
    return _message(field, body)


@lru_cache(maxsize=2**12)
def _label(pair: tuple[str, str]) -> bytes:
    return _message(1, _text(1, pair[0]) + _text(2, pair[1]))


def _text(field: int, text: str) -> bytes:
    return _message(field, text.encode(errors="replace"))


def _message(field: int, body: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(body)) + body


def _double(field: int, number: float) -> bytes:
    return _varint(field << 3 | 1) + _pack_double(number)


def _integer(field: int, number: float) -> bytes:
    return _varint(field << 3) + _varint(int(number) % 2**64)


@lru_cache(maxsize=2**12)
def _signed(number: float) -> bytes:
    return _varint(int(2 * number if number >= 0 else -2 * number - 1))


@lru_cache(maxsize=2**12)
def _varint(number: int) -> bytes:
    """Return seven bits to a byte, lowest first, with the top bit set in all but the last."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


# With a threshold above zero, even an empty histogram is taken for a native one.
_ZERO_THRESHOLD = _double(6, histograms.upper_bound(histograms.ZERO_BUCKET))
_SCHEMA_AND_THRESHOLD = b"\x28" + _signed(histograms.SCHEMA) + _ZERO_THRESHOLD
