"""Confidence intervals for the change of a mean or a percentile. docs/compare.md has the method.

Nothing here is random, so the same sources always give the same answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, inf, log, sqrt
from statistics import NormalDist
from typing import NamedTuple

from ..model.history import Times

MIN_REQUESTS = 10  # With fewer on either side, nothing is bounded.
_MIN_DEGREES = 4.0
_SPLITS = (0.0, 0.02, 0.1, 0.5, 0.9, 0.98, 1.0)  # Of a quantile, between the two terms of a sum.

Bucket = tuple[float, float, float]
"""The least and the most that its times can be, and their number."""


@dataclass(frozen=True)
class Sample:
    """One side's times, in seconds."""

    count: float
    mean: float
    variance: float
    dependence: float = 1.0
    """How many consecutive times say as much as one independent time."""
    degrees: float = inf
    """The degrees of freedom with which the variance of the mean is known."""
    buckets: Sequence[Bucket] = ()
    """In order. Empty if the source has no percentiles."""
    waits: Sequence[Bucket] = ()
    """Times that add to those in `buckets`, though nothing tells which goes with which."""
    rank_dependence: tuple[float, float] | None = None
    """The dependence and the degrees for quantiles, where they differ from the mean's."""

    def value(self, quantile: float | None) -> float | None:
        """Return the best estimate of a quantile, or of the mean for None."""
        if quantile is None:
            return self.mean
        if self.waits or not self.buckets:
            return None
        low, high, position = _find(self.buckets, quantile)
        return low + (high - low) * position if high < inf else None

    def at_least(self, quantile: float) -> float:
        """A sum is under a + b only if one term is under a, or the other under b."""
        if not self.waits:
            return _find(self.buckets, quantile)[0]
        return max(
            _find(self.buckets, quantile * part)[0] + _find(self.waits, quantile * (1 - part))[0]
            for part in _SPLITS
        )

    def at_most(self, quantile: float) -> float:
        if not self.waits:
            return _find(self.buckets, quantile)[1]
        rest = max(1 - quantile, 0.0)
        return min(
            _find(self.buckets, 1 - rest * part)[1] + _find(self.waits, 1 - rest * (1 - part))[1]
            for part in _SPLITS
        )


class Interval(NamedTuple):
    """What a change can be: in seconds, and as a fraction of the earlier figure."""

    low: float = -inf
    high: float = inf
    relative_low: float = -1.0
    relative_high: float = inf


def constant(seconds: float) -> Sample:
    """Return a sample with no uncertainty, such as a limit to compare with."""
    return Sample(1e9, seconds, 0.0, buckets=[(seconds, seconds, 1.0)])


def sample_of(times: Times) -> Sample:
    """Describe a log's times, with the dependence that their order shows."""
    count = times.count
    used = [(bucket, each) for bucket, each in enumerate(times.counts) if each]
    mean, log_mean = sum(times.batches) / count, sum(times.log_batches) / count
    variance = max(times.squares / count - mean**2, 0.0)
    log_variance = sum((bucket - log_mean) ** 2 * each for bucket, each in used) / count
    of_mean = _dependence(times, times.batches, variance)
    of_ranks = max(of_mean, _dependence(times, times.log_batches, log_variance))
    buckets = [(times.sums[bucket] / each,) * 2 + (each,) for bucket, each in used]
    return Sample(count, mean, variance, *of_mean, buckets, rank_dependence=of_ranks)


def _dependence(times: Times, batches: Sequence[float], variance: float) -> tuple[float, float]:
    """Return the integrated autocorrelation time, and its degrees of freedom.

    This is Geyer's initial positive sequence: the batches' autocovariances are added up, two lags
    at a time, for as long as they are positive.
    """
    size = times.batch_size
    means = [each / size for each in batches[: times.count // size]]
    count = len(means)
    center = sum(means) / count
    if variance <= 1e-12 * center**2:  # Only rounding errors vary.
        return 1.0, count - 1.0
    offsets = [each - center for each in means]

    def covariance(lag: int) -> float:
        return sum(map(float.__mul__, offsets, offsets[lag:])) / count

    total, window = covariance(0), 1
    for lag in range(1, count // 4, 2):
        if (pair := covariance(lag) + covariance(lag + 1)) <= 0:
            break
        total, window = total + 2 * pair, window + 4
    # Offsets from the series' own mean hide the part of the variance that the mean itself has.
    total /= max(1 - window / count, 0.5)
    return max(total * size / variance, 1.0), count / window


def interval(before: Sample, after: Sample, quantile: float | None, risk: float) -> Interval:
    """Return the interval for the change of a quantile, or of the mean for None.

    Args:
        risk: The chance that the true change is below it, and also that it is above.
    """
    if not (_is_enough(before, quantile) and _is_enough(after, quantile)):
        return Interval()
    if quantile is not None:
        before, after = _for_ranks(before), _for_ranks(after)
    before, after = _pooled(before, after), _pooled(after, before)
    if quantile is None:
        low, least_ratio = _least_rise_of_mean(before, after, risk)
        fall, least_inverse = _least_rise_of_mean(after, before, risk)
        low = max(low, -before.mean)  # No time falls below zero.
    else:
        low, least_ratio = _least_rise_of_quantile(before, after, quantile, risk)
        fall, least_inverse = _least_rise_of_quantile(after, before, quantile, risk)
    return Interval(low, -fall, least_ratio - 1, _ratio(1, least_inverse) - 1)


def requests_needed(quantile: float | None) -> int:
    """Return the fewest requests with which a quantile, or the mean for None, is compared."""
    return max(MIN_REQUESTS, round(1 / (1 - (quantile or 0.0))))


def _is_enough(sample: Sample, quantile: float | None) -> bool:
    return sample.count >= requests_needed(quantile) and (quantile is None or bool(sample.buckets))


def _for_ranks(sample: Sample) -> Sample:
    dependence, degrees = sample.rank_dependence or (sample.dependence, sample.degrees)
    return replace(sample, dependence=dependence, degrees=degrees)


def _pooled(sample: Sample, other: Sample) -> Sample:
    """Raise a side's spread and dependence towards the other's, if those are higher.

    A run that happened to meet no long request or queue seems both fast and steady.
    """
    if not (sample.variance and other.variance and other.mean):
        return sample
    weight = other.count / (sample.count + other.count)
    scaled = other.variance * min(sample.mean / other.mean, 1.0) ** 2
    return replace(
        sample,
        variance=sample.variance + weight * max(scaled - sample.variance, 0.0),
        dependence=max(sample.dependence, other.dependence - 1),  # The 1 is for its own noise.
    )


def _least_rise_of_mean(before: Sample, after: Sample, risk: float) -> tuple[float, float]:
    """Return lower bounds for the difference, by Welch, and for the ratio, by Fieller."""
    errors = [each.variance * each.dependence / each.count for each in (before, after)]
    t = _critical_value(risk, errors, (before.degrees, after.degrees))
    b, a = before.mean, after.mean
    margin_b, margin_a = (t * t * error for error in errors)
    difference = a - b - sqrt(margin_a + margin_b)
    if a * a <= margin_a:
        return difference, 0.0
    root = sqrt(margin_b * (a * a - margin_a) + b * b * margin_a)
    return difference, _ratio(a * a - margin_a, a * b + root)


def _least_rise_of_quantile(
    before: Sample, after: Sample, quantile: float, risk: float
) -> tuple[float, float]:
    """Return lower bounds for the difference and the ratio, by inverting Mood's quantile test.

    They compare a higher rank of `before` with a lower rank of `after`. The ranks are as far apart
    as chance could put them, by the likelihood ratio, in two samples of one distribution.
    """
    n_before, n_after = before.count / before.dependence, after.count / after.dependence
    t = _critical_value(risk, (1 / n_before, 1 / n_after), (before.degrees, after.degrees))
    weight = n_after / (n_before + n_after)

    def ranks(gap: float) -> tuple[float, float]:
        upper = min(max(quantile + gap * weight, gap), 1.0)
        return upper, upper - gap

    def is_beyond_chance(gap: float) -> bool:
        upper, lower = ranks(gap)
        pooled = upper - gap * weight
        evidence = n_before * _divergence(upper, pooled) + n_after * _divergence(lower, pooled)
        return 2 * evidence >= t * t

    too_small, enough = 0.0, 1.0
    for _ in range(24):
        gap = (too_small + enough) / 2
        too_small, enough = (too_small, gap) if is_beyond_chance(gap) else (gap, enough)
    if enough == 1.0:
        return -inf, 0.0
    upper, lower = ranks(enough)
    # Half a request more on each side, because ranks are whole numbers.
    most = before.at_most(upper + 0.5 / before.count)
    least = after.at_least(lower - 0.5 / after.count)
    return least - most, _ratio(least, most) if least else 0.0


def _divergence(p: float, q: float) -> float:
    """Return the Kullback-Leibler divergence between two coins."""
    return sum(a * log(a / b) for a, b in ((p, q), (1 - p, 1 - q)) if a > 0 and b > 0)


def _critical_value(risk: float, variances: Sequence[float], degrees: Sequence[float]) -> float:
    """Return Student's t for a sum of estimated variances, with Satterthwaite's degrees."""
    z = NormalDist().inv_cdf(1 - risk)
    spread = sum(v * v / max(d, 1.0) for v, d in zip(variances, degrees, strict=True))
    if not spread:
        return z
    freedom = min(max(sum(variances) ** 2 / spread, _MIN_DEGREES), 1e6)
    # A closed form that is within 1.5% of the tables at our usual risks.
    return sqrt(freedom * (exp(z * z * (freedom - 1.5) / (freedom - 1) ** 2) - 1))


def _find(buckets: Sequence[Bucket], quantile: float) -> tuple[float, float, float]:
    """Return the bounds of a quantile's bucket, and how far into the bucket it lies."""
    rank = min(quantile, 1.0) * sum(count for *_, count in buckets)
    for low, high, count in buckets:
        if rank <= count + 1e-9:
            return low, high, min(max(rank / count, 0.0), 1.0)
        rank -= count
    return *buckets[-1][:2], 1.0


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else inf
