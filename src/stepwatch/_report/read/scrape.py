"""Parses the Prometheus samples of Stepwatch, KServe and TorchServe, and adds them up.

prometheus-client's parser is not used, because it stops at the first line that it cannot read, and
a source here may mix a scrape with log lines.
"""

import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import inf
from operator import neg
from typing import NamedTuple

from ..._core.labels import UNKNOWN_MODEL
from ..._store import histograms
from ..errors import CommandError, LimitError
from ..model.request import MAX_NAME_LENGTH, Model
from ..model.times import Bucket

STEP_DURATION = "stepwatch_step_duration_seconds"
STEP_SHARED = "stepwatch_step_shared_seconds"
STEP_EXCLUDED = "stepwatch_step_excluded_seconds"
REQUEST_DURATION = "stepwatch_request_duration_seconds"
QUEUE_DURATION = "stepwatch_queue_duration_seconds"
BATCH_SIZE = "stepwatch_batch_size"
OUTPUT_DURATIONS = tuple(
    f"stepwatch_time_{name}_seconds"
    for name in ("to_first_chunk", "to_first_token", "per_output_token")
)
OUTPUT_TOKENS = "stepwatch_output_tokens"
PROXY_WAIT = "stepwatch_proxy_queue_seconds"
SERVER_WAIT = "stepwatch_server_queue_seconds"
CAUSE_SECONDS = "stepwatch_cause_seconds"
REQUEST_LOOP_LAG = "stepwatch_request_loop_lag_seconds"
LOOP_LAG = "stepwatch_event_loop_lag_seconds"
LOOP_HELD = "stepwatch_event_loop_held_seconds"
GC_PAUSE = "stepwatch_gc_pause_seconds"
RESOURCE_BUSY = "stepwatch_resource_busy_seconds"
POOL_WAITING, RESOURCE_SLOTS = "stepwatch_thread_pool_waiting", "stepwatch_resource_slots"
KSERVE_STEPS = {
    f"request_{step}_seconds": step for step in ("preprocess", "explain", "predict", "postprocess")
}
TORCHSERVE_REQUESTS = "ts_inference_requests_total"
TORCHSERVE_LATENCY = "ts_inference_latency_microseconds"
TORCHSERVE_QUEUE = "ts_queue_latency_microseconds"
TORCHSERVE_COUNTERS = (TORCHSERVE_REQUESTS, TORCHSERVE_LATENCY, TORCHSERVE_QUEUE)
TORCHSERVE_STEP_PREFIX = "ts_handler_"
# Each step is a family of its own: a gauge, unless metrics.yaml makes it a histogram. Each of these
# names stands for all of one type, with the step as its label.
TORCHSERVE_STEP_GAUGE, TORCHSERVE_STEP_HISTOGRAM = "ts_handler_* gauge", "ts_handler_* histogram"
_GAUGES = POOL_WAITING, RESOURCE_SLOTS, TORCHSERVE_STEP_GAUGE

ACCEPT = "text/plain; exponential=1, */*; q=0.1"
"""Asks Stepwatch to add its exponential buckets, as comments. Other servers ignore it."""

# A server's default limits allow fewer than this.
_MAX_SERIES = 100_000
_MAX_BUCKETS = 10_000_000
_MAX_BUCKETS_PER_SERIES = 1000
_MAX_EXPONENTIAL_BUCKETS = 10_000_000  # Later series have only their classic buckets.

# Each family that is read, with the labels that the report tells apart besides the model's.
_LABELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys([STEP_DURATION, STEP_SHARED, STEP_EXCLUDED], ("step",)),
    REQUEST_DURATION: ("outcome",),
    CAUSE_SECONDS: ("step", "cause"),
    LOOP_HELD: ("step", "route"),
    POOL_WAITING: ("pool",),
    **dict.fromkeys([RESOURCE_BUSY, RESOURCE_SLOTS], ("resource", "pool")),
    **dict.fromkeys([*OUTPUT_DURATIONS, OUTPUT_TOKENS], ()),
    **dict.fromkeys([QUEUE_DURATION, BATCH_SIZE, PROXY_WAIT, SERVER_WAIT, REQUEST_LOOP_LAG], ()),
    **dict.fromkeys([LOOP_LAG, GC_PAUSE, *KSERVE_STEPS, *TORCHSERVE_COUNTERS], ()),
}
_FAMILIES = "|".join([*_LABELS, TORCHSERVE_STEP_PREFIX + r"\w{1,200}?"])
_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_ONE_LABEL = rf"\s*+(?:\w++|{_QUOTED})={_QUOTED}\s*+,?"

is_scrape_line = re.compile(
    rf"""\s*+(?:
        \#\s(?:HELP|TYPE|UNIT|EXPONENTIAL)\s
        | process_start_time_seconds\s
        | [A-Za-z_:][\w:]*+\{{\s*+(?:\w++=)?"  # name{{label="
        | (?:{_FAMILIES})\w*+\s*+\{{
        | \{{{_QUOTED}\s*+[,}}]                # {{"a name that needs quotes",
    )""",
    re.VERBOSE,
).match
"""Tells whether a line is in Prometheus's text format, whichever metric it is about."""

_KNOWN_LINE = re.compile(
    rf"\s*+(?:#\sTYPE\s(?:{_FAMILIES})\s|({_FAMILIES})(?:_(bucket|count|sum|total))?\s*+\{{)"
)
# `le` is captured apart, so that the other labels are parsed once for all of a series' buckets.
_LABELS_AND_VALUE = re.compile(
    rf'((?:(?!\s*+le=){_ONE_LABEL})*+)(?:\s*+le="([^"]*+)"\s*+,?((?:{_ONE_LABEL})*+))?'
    r"\s*+\}\s++(\S++)"
)
_EXPONENTIAL_START = re.compile(rf"\s*+#\sEXPONENTIAL\s1\s({_FAMILIES})\{{")
_LABELS_AND_BUCKETS = re.compile(rf"((?:{_ONE_LABEL})*+)\}}((?:\s++-?\d{{1,3}}:\d{{1,20}}+)*+)\s*+")
_LABEL = re.compile(rf"(\w++|{_QUOTED})=({_QUOTED})")


class SeriesKey(NamedTuple):
    """What the report tells apart. Samples that differ only in other labels are added up."""

    model: Model
    family: str
    label: str = ""
    second_label: str = ""


@dataclass(slots=True)
class Series:
    """A histogram, or a counter, which uses only `sum`. A value that had no sample is None."""

    count: float | None = None
    sum: float | None = None
    count_samples: int = 0
    """How many samples were added into `count`, or into a step's gauge: one for each host, say."""
    # Parallel arrays, in order of bound. A large scrape has millions of buckets, and a dict would
    # take six times the memory.
    bounds: "array[float]" = field(default_factory=lambda: array("d"))
    bucket_counts: "array[float]" = field(default_factory=lambda: array("d"))
    bucket_samples: "array[int]" = field(default_factory=lambda: array("I"))
    # The exponential buckets' numbers and counts, in no order. A bucket may come several times.
    exponential_numbers: "array[int]" = field(default_factory=lambda: array("h"))
    exponential_counts: "array[float]" = field(default_factory=lambda: array("d"))

    def add_bucket(self, bound: float, count: float, samples: int = 1) -> bool:
        """Add a bucket's sample, and tell whether its bound is new."""
        index = bisect_left(self.bounds, bound)
        if index < len(self.bounds) and self.bounds[index] == bound:
            self.bucket_counts[index] += count
            self.bucket_samples[index] += samples
            return False
        if len(self.bounds) >= _MAX_BUCKETS_PER_SERIES:
            raise LimitError(f"its series has over {_MAX_BUCKETS_PER_SERIES:,} buckets")
        self.bounds.insert(index, bound)
        self.bucket_counts.insert(index, count)
        self.bucket_samples.insert(index, samples)
        return True

    def add(self, other: "Series") -> int:
        """Add another server's series, and return the number of new bounds."""
        self.count = self.count if other.count is None else (self.count or 0.0) + other.count
        self.sum = self.sum if other.sum is None else (self.sum or 0.0) + other.sum
        self.count_samples += other.count_samples
        with suppress(LimitError):  # Only the bounds that all servers have are used.
            return sum(
                map(self.add_bucket, other.bounds, other.bucket_counts, other.bucket_samples)
            )
        return 0

    def buckets(self) -> dict[float, float]:
        """Return cumulative counts by upper bound, in order.

        Servers may have different buckets, and only the bounds that all of them have add up.
        """
        columns = zip(self.bounds, self.bucket_counts, self.bucket_samples, strict=True)
        return {bound: count for bound, count, samples in columns if samples == self.count_samples}

    def above(self, seconds: float) -> tuple[float, float]:
        """Estimate the number and the sum of the values in the buckets from `seconds` up."""
        count = estimate = low = count_below = 0.0
        for high, cumulative in self.buckets().items():
            if low >= seconds:
                count += cumulative - count_below
                estimate += (cumulative - count_below) * (low if high == inf else (low + high) / 2)
            low, count_below = high, cumulative
        return count, min(estimate, self.sum or 0.0)

    def minus(self, earlier: "Series") -> "Series":
        """Return the increase since an earlier scrape."""
        before = dict(zip(earlier.bounds, earlier.bucket_counts, strict=True))
        buckets = zip(self.bounds, self.bucket_counts, strict=True)
        return replace(
            self,
            count=self.count and max(self.count - (earlier.count or 0.0), 0.0),
            sum=self.sum and max(self.sum - (earlier.sum or 0.0), 0.0),
            bucket_counts=array("d", [count - before.get(bound, 0.0) for bound, count in buckets]),
            exponential_numbers=self.exponential_numbers + earlier.exponential_numbers,
            exponential_counts=self.exponential_counts
            + array("d", map(neg, earlier.exponential_counts)),
        )


def exponential_buckets(series: Sequence[Series], buckets_per_bar: int = 1) -> list[Bucket]:
    """Return the exponential buckets of some histograms together, without the empty ones.

    Each is 2.2% wide, apart from the one from zero to a microsecond. There are none unless they
    hold all the values, which they do not if some came from a scrape without them.
    """
    counts: defaultdict[int, float] = defaultdict(float)
    for each in series:
        for bucket, count in zip(each.exponential_numbers, each.exponential_counts, strict=True):
            counts[bucket + -bucket % buckets_per_bar] += count
    bound, zero = histograms.upper_bound, histograms.ZERO_BUCKET
    bars = [
        (bound(top - buckets_per_bar) if top > zero else 0.0, bound(top), count)
        for top, count in sorted(counts.items())
        if count > 0
    ]
    # The two kinds are read a moment apart, so a busy server's may differ by a value or two.
    whole = sum(each.count or 0.0 for each in series)
    return bars if abs(sum(count for *_, count in bars) - whole) <= whole / 1000 else []


def classic_buckets(series: Sequence[Series]) -> list[Bucket]:
    """Return the classic buckets of some histograms together, without the empty ones and +Inf."""
    all_buckets = [each.buckets() for each in series]
    bars = []
    low = count_below = 0.0
    for high in all_buckets[0]:
        if high < inf and all(high in buckets for buckets in all_buckets):
            cumulative = sum(buckets[high] for buckets in all_buckets)
            if cumulative > count_below:
                bars.append((low, high, cumulative - count_below))
                count_below = cumulative
            low = high
    return bars


class Scrape:
    """The samples of one or more scrapes that the report has a use for."""

    def __init__(self) -> None:
        self.series: dict[SeriesKey, Series] = {}
        self.is_recent = False  # True if it does not reach back to the server's start.
        self._bucket_count = self._exponential_count = 0

    def read_line(self, line: str) -> bool:
        """Add a line for which `is_scrape_line` holds, and tell whether its metric is known."""
        start = _KNOWN_LINE.match(line)
        if not start:
            return self._read_exponential_buckets(line)
        family, suffix = start.groups()
        if not family:  # Before its first request, a server shows only HELP and TYPE lines.
            return True
        rest = _LABELS_AND_VALUE.match(line, start.end())
        if not rest or not 0 <= (value := float(rest[4])) < 1e30:
            raise ValueError(line)
        key = _series_key(family, rest[1] + (rest[3] or ""))
        if key.family == TORCHSERVE_STEP_HISTOGRAM and not suffix:
            key = key._replace(family=TORCHSERVE_STEP_GAUGE)
        series = self.series.get(key) or self.series.setdefault(key, Series())
        if suffix == "bucket":
            if (bound := float(rest[2])) > 0:
                self._bucket_count += series.add_bucket(bound, value)
        elif suffix == "count":
            series.count = (series.count or 0.0) + value
            series.count_samples += 1
        else:
            series.sum = (series.sum or 0.0) + value
            series.count_samples += key.family == TORCHSERVE_STEP_GAUGE
        self._check_size()
        return True

    def _check_size(self) -> None:
        if len(self.series) > _MAX_SERIES or self._bucket_count > _MAX_BUCKETS:
            raise CommandError(
                f"the scrape has over {_MAX_SERIES:,} series of distinct models and steps, or over "
                f"{_MAX_BUCKETS:,} buckets in them."
            )

    @property
    def size(self) -> int:
        """A measure of its memory, in buckets. A series takes as much as 30 of them."""
        return 30 * len(self.series) + self._bucket_count + self._exponential_count

    def add(self, other: "Scrape") -> "Scrape":
        """Add another server's samples, and return this scrape."""
        self.is_recent |= other.is_recent
        for key, theirs in other.series.items():
            series = self.series.setdefault(key, Series())
            self._bucket_count += series.add(theirs)
            if self._exponential_count < _MAX_EXPONENTIAL_BUCKETS:
                series.exponential_numbers.extend(theirs.exponential_numbers)
                series.exponential_counts.extend(theirs.exponential_counts)
                self._exponential_count += len(theirs.exponential_numbers)
        self._check_size()
        return self

    def _read_exponential_buckets(self, line: str) -> bool:
        start = _EXPONENTIAL_START.match(line)
        if not start:
            return False
        rest = _LABELS_AND_BUCKETS.fullmatch(line, start.end())
        if not rest:
            raise ValueError(line)
        series = self.series.get(_series_key(start[1], rest[1]))  # Its samples come first.
        if series and self._exponential_count < _MAX_EXPONENTIAL_BUCKETS:
            numbers = rest[2].replace(":", " ").split()
            series.exponential_numbers.extend(map(int, numbers[::2]))
            series.exponential_counts.extend(map(float, numbers[1::2]))
            self._exponential_count += len(numbers) // 2
        return True

    def restarted_since(self, earlier: "Scrape") -> bool:
        """Tell whether any count or sum is lower than it was in an earlier scrape."""
        for key, before in earlier.series.items():
            if key.family in _GAUGES:
                continue
            now = self.series.get(key) or Series()
            for new, old in ((now.count, before.count), (now.sum, before.sum)):
                if (new or 0.0) < (old or 0.0) * (1 - 1e-9):
                    return True
        return False

    def minus(self, earlier: "Scrape") -> "Scrape":
        """Return what was added since an earlier scrape."""
        increase = Scrape()
        increase.is_recent = True
        for key, series in self.series.items():
            before = None if key.family in _GAUGES else earlier.series.get(key)
            increase.series[key] = series.minus(before) if before else series
        return increase


@lru_cache(maxsize=4)
def _series_key(family: str, labels_text: str) -> SeriesKey:
    labels = dict(_LABEL.findall(labels_text))
    if family.startswith(TORCHSERVE_STEP_PREFIX):
        model = _label_value(labels.get("ModelName", '""')), ""
        step = family.removeprefix(TORCHSERVE_STEP_PREFIX)
        return SeriesKey(model, TORCHSERVE_STEP_HISTOGRAM, step)
    names = "model_name", "model_version", *_LABELS[family]
    name, version, *others = (_label_value(labels.get(each, '""')) for each in names)
    if family == REQUEST_DURATION and (not name or (name, version) == UNKNOWN_MODEL):
        others.append(_label_value(labels.get("route", '""')))
    return SeriesKey((name, version if name else ""), family, *others)


def _label_value(quoted: str) -> str:
    unescaped = re.sub(r"\\(.)", lambda escape: escape[1].replace("n", "\n"), quoted[1:-1])
    return unescaped[:MAX_NAME_LENGTH]
