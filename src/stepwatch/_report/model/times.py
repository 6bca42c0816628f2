"""A distribution of times: exact from a log, and in buckets from a scrape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, sqrt
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

Bucket = tuple[float, float, float]
"""The least and the most that some times can be, and their number."""

QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}  # Those that are shown.
MIN_SECONDS = 1e-7  # On a logarithmic scale, anything shorter counts as this.

_BAR_WIDTH = 0.2  # In natural logarithms, so each bar of a chart is 22% wider than the last.


@dataclass(frozen=True)
class Ranks:
    """Buckets in ascending order, in which any quantile can be looked up.

    An exact value is a bucket whose bounds are equal. The last upper bound may be infinite.
    """

    lows: Floats
    highs: Floats
    cumulative_counts: Floats

    @classmethod
    def of_buckets(cls, buckets: Sequence[Bucket]) -> "Ranks":
        lows, highs, counts = np.array(buckets, float).T
        return cls(lows, highs, counts.cumsum())

    @classmethod
    def of_values(cls, values: Floats, weights: Floats) -> "Ranks":
        order = values.argsort()
        ascending = values[order]
        return cls(ascending, ascending, weights[order].cumsum())

    def bounds(self, quantile: float) -> tuple[float, float]:
        """Return the least and the most that a quantile can be."""
        index = self._index(quantile)
        return float(self.lows[index]), float(self.highs[index])

    def quantile(self, quantile: float) -> float:
        """Interpolate within the quantile's bucket, as Prometheus does. It may be infinite."""
        index, counts = self._index(quantile), self.cumulative_counts
        below = counts[index - 1] if index else 0.0
        position = float((quantile * counts[-1] - below) / (counts[index] - below))
        low, high = self.bounds(quantile)
        return low + (high - low) * position

    def _index(self, quantile: float) -> int:
        rank = min(quantile, 1.0) * self.cumulative_counts[-1]
        return int(self.cumulative_counts.searchsorted(rank * (1 - 1e-12)))  # Allows for rounding.


class Times(Protocol):
    """The durations of a part, or of whole requests, in seconds."""

    @property
    def count(self) -> int | None:
        """None if the source gives only the mean."""

    @property
    def mean(self) -> float: ...

    @property
    def variance(self) -> float: ...

    @property
    def estimated(self) -> bool:
        """Whether the quantiles are interpolated within wide buckets."""

    @property
    def ranks(self) -> Ranks | None:
        """None if the source gives no distribution."""

    @property
    def in_order(self) -> tuple[Floats, Floats] | None:
        """The times and their weights as they followed each other, if the source keeps that."""

    def quantile(self, quantile: float) -> float | None: ...

    def histogram(self) -> list[Bucket]:
        """Return the bars for a chart with a logarithmic axis."""


@dataclass(frozen=True)
class ExactTimes:
    """Logged times. In a long log, each stands for as many as its weight, but the sum is exact."""

    values: Floats
    weights: Floats
    sum: float
    estimated = False

    @cached_property
    def count(self) -> int:
        return int(self.weights.sum())

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @cached_property
    def variance(self) -> float:
        return weighted_variance(self.values, self.weights)

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks.of_values(self.values, self.weights)

    @property
    def in_order(self) -> tuple[Floats, Floats]:
        return self.values, self.weights

    def quantile(self, quantile: float) -> float:
        return self.ranks.quantile(quantile)

    def histogram(self) -> list[Bucket]:
        bars = np.log(np.maximum(self.values, MIN_SECONDS) / MIN_SECONDS) // _BAR_WIDTH
        counts = np.bincount(bars.astype(int), self.weights)
        edges = MIN_SECONDS * np.exp(np.arange(len(counts) + 1) * _BAR_WIDTH)
        return [(float(edges[i]), float(edges[i + 1]), float(n)) for i, n in enumerate(counts) if n]


@dataclass(frozen=True)
class BucketedTimes:
    """A scrape's histogram, or with no buckets, only a mean.

    Attributes:
        buckets: The narrowest that the scrape has, without the empty ones and +Inf.
        bars: The same times in buckets that suit a chart.
        estimated: True for classic buckets, and False for exponential ones, which are 2.2% wide.
    """

    count: int | None
    mean: float
    buckets: Sequence[Bucket] = ()
    bars: Sequence[Bucket] = ()
    estimated: bool = False
    in_order = None

    @property
    def variance(self) -> float:
        """With no buckets, the times are taken to be exponential, whose deviation is its mean."""
        if not (self.buckets and self.count):
            return self.mean**2
        # The times within a bucket are taken to be uniform, whose variance is width² / 12.
        squares = sum(
            count * (((low + high) / 2 - self.mean) ** 2 + (high - low) ** 2 / 12)
            for low, high, count in self.buckets
        )
        if overflow := self._overflow:
            left_over = self.mean * self.count - sum(n * high for _, high, n in self.buckets)
            squares += overflow * (max(left_over / overflow, self.buckets[-1][1]) - self.mean) ** 2
        return squares / self.count

    @property
    def _overflow(self) -> float:
        """The number of times above the last classic bound."""
        in_buckets = sum(count for *_, count in self.buckets)
        return max((self.count or 0) - in_buckets, 0.0) if self.estimated else 0.0

    @cached_property
    def ranks(self) -> Ranks | None:
        if not self.buckets:
            return None
        overflow = [(self.buckets[-1][1], inf, self._overflow)] if self._overflow else []
        return Ranks.of_buckets([*self.buckets, *overflow])

    def quantile(self, quantile: float) -> float | None:
        if self.ranks is None:
            return None
        low, high = self.ranks.bounds(quantile)
        if not self.estimated:  # A narrow bucket's geometric mean is within 1.1% of all its times.
            return sqrt(low * high)
        return self.ranks.quantile(quantile) if high < inf else None

    def histogram(self) -> list[Bucket]:
        return [(low or high / 2, high, count) for low, high, count in self.bars]


def even_sample(times: Times, size: int) -> Floats:
    """Return evenly spaced quantiles. The mean stands in for any that is not known."""
    quantiles = (times.quantile((index + 0.5) / size) for index in range(size))
    return np.array([times.mean if each is None else each for each in quantiles])


def weighted_variance(values: Floats, weights: Floats) -> float:
    return float(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights))
