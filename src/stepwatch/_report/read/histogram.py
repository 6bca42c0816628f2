"""Counts logged times in buckets, and turns them into a row of the report."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate, compress
from math import ceil
from typing import Any

from ..model.buckets import BUCKETS_PER_BAR, bar_array, bucket_arrays, bucket_of, lower_bound
from ..model.parts import Part
from ..model.traffic import QUANTILES, Row


class Histogram:
    """The times of one part, or of the whole request.

    `counts` and `sums` are indexed by the bucket of the part's own duration. `self_time_by_total`
    is indexed by the bucket of the request's total, which shows what slow requests spent time on.

    Args:
        width: How many buckets each index covers: one, or a bar's.
    """

    __slots__ = ("width", "counts", "sums", "self_time_by_total")

    def __init__(self, width: int = 1) -> None:
        self.width = width
        arrays: list[Any] = bucket_arrays(3) if width == 1 else [bar_array() for _ in range(3)]
        self.counts, self.sums, self.self_time_by_total = arrays

    def add(self, seconds: float) -> None:
        index = bucket_of(seconds) // self.width
        self.counts[index] += 1.0
        self.sums[index] += seconds

    def row(self, part: Part) -> Row:
        used = list(compress(range(len(self.counts)), self.counts))
        cumulative = list(accumulate(self.counts[index] for index in used))
        count = cumulative[-1]
        quantile_indexes = [
            used[bisect_left(cumulative, ceil(quantile * count - 1e-9))] for quantile in QUANTILES
        ]
        bars: Counter[int] = Counter()
        for index in used:
            bucket = index * self.width
            bars[bucket - bucket % BUCKETS_PER_BAR] += int(self.counts[index])
        return Row(
            part,
            count=int(count),
            mean=sum(self.sums) / count,
            quantiles=tuple(self.sums[index] / self.counts[index] for index in quantile_indexes),
            estimated=self.width > 1,
            histogram=[
                (lower_bound(first), lower_bound(first + BUCKETS_PER_BAR), height)
                for first, height in bars.items()
            ],
        )
