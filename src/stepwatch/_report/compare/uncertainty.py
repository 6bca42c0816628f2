"""Confidence intervals for the change of a mean or a percentile.

docs/internals/compare.md has the method. Nothing here is random, so the same sources always give
the same answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, inf, log, sqrt
from statistics import NormalDist
from typing import NamedTuple

from ..model.times import Ranks
from .autocorrelation import INDEPENDENT, Autocorrelation

MIN_REQUESTS = 10  # With fewer on either side, nothing is bounded.

_MIN_DEGREES_OF_FREEDOM = 4.0  # Below this, the approximation of Student's t is poor.
_BISECTION_STEPS = 24
# The ways in which a tail probability is divided between the two terms of a sum.
_UNION_BOUND_SPLITS = (0.0, 0.02, 0.1, 0.5, 0.9, 0.98, 1.0)


@dataclass(frozen=True)
class SampleStatistics:
    """What an interval needs of one side's times, in seconds."""

    count: float
    mean: float
    variance: float
    autocorrelation: Autocorrelation = INDEPENDENT
    ranks: Ranks | None = None
    """None if the source has no percentiles."""
    wait_ranks: Ranks | None = None
    """Waits that add to the times in `ranks`. The joint distribution of the two is unknown."""
    rank_autocorrelation: Autocorrelation | None = None
    """That for quantiles, where it differs from the mean's."""

    @property
    def effective_count(self) -> float:
        """The effective sample size: how many independent times would tell as much."""
        return self.count / self.autocorrelation.time

    def value(self, quantile: float | None) -> float | None:
        """Return the point estimate of a quantile, or of the mean for None."""
        if quantile is None:
            return self.mean
        if self.wait_ranks or not self.ranks or self.ranks.bounds(quantile)[1] == inf:
            return None
        return self.ranks.quantile(quantile)

    def lower_bound(self, quantile: float) -> float:
        """Return the least that a sample quantile can be, given the buckets and the waits.

        With waits, this is a union bound: a sum is under a + b only if one term is under a, or the
        other is under b.
        """
        assert self.ranks
        if not self.wait_ranks:
            return self.ranks.bounds(quantile)[0]
        return max(
            self.ranks.bounds(quantile * split)[0]
            + self.wait_ranks.bounds(quantile * (1 - split))[0]
            for split in _UNION_BOUND_SPLITS
        )

    def upper_bound(self, quantile: float) -> float:
        """Return the most that a sample quantile can be. See `lower_bound`."""
        assert self.ranks
        if not self.wait_ranks:
            return self.ranks.bounds(quantile)[1]
        above = max(1 - quantile, 0.0)
        return min(
            self.ranks.bounds(1 - above * split)[1]
            + self.wait_ranks.bounds(1 - above * (1 - split))[1]
            for split in _UNION_BOUND_SPLITS
        )


class ChangeInterval(NamedTuple):
    """What a change can be: in seconds, and as a fraction of the earlier figure."""

    low: float = -inf
    high: float = inf
    relative_low: float = -1.0
    relative_high: float = inf


def constant(seconds: float) -> SampleStatistics:
    """Return statistics with no uncertainty, such as a limit to compare with."""
    return SampleStatistics(1e9, seconds, 0.0, ranks=Ranks.of_buckets([(seconds, seconds, 1.0)]))


def requests_needed(quantile: float | None) -> int:
    """Return the fewest requests with which a quantile, or the mean for None, is compared."""
    return max(MIN_REQUESTS, round(1 / (1 - (quantile or 0.0))))


def interval(
    before: SampleStatistics, after: SampleStatistics, quantile: float | None, alpha: float
) -> ChangeInterval:
    """Return the confidence interval for the change of a quantile, or of the mean for None.

    Args:
        alpha: The significance level of each end: the chance that the true change is beyond it.
    """
    if min(before.count, after.count) < requests_needed(quantile):
        return ChangeInterval()
    if quantile is not None:
        if not (before.ranks and after.ranks):
            return ChangeInterval()
        before, after = (
            replace(each, autocorrelation=each.rank_autocorrelation or each.autocorrelation)
            for each in (before, after)
        )
    before, after = _pooled(before, after), _pooled(after, before)
    # The upper end of a rise is the lower end of the fall, with the sides swapped.
    if quantile is None:
        least_rise, least_ratio = _lower_bounds_for_mean(before, after, alpha)
        least_fall, least_inverse_ratio = _lower_bounds_for_mean(after, before, alpha)
        least_rise = max(least_rise, -before.mean)  # No time falls below zero.
    else:
        least_rise, least_ratio = _lower_bounds_for_quantile(before, after, quantile, alpha)
        least_fall, least_inverse_ratio = _lower_bounds_for_quantile(after, before, quantile, alpha)
    return ChangeInterval(
        least_rise, -least_fall, least_ratio - 1, _ratio(1, least_inverse_ratio) - 1
    )


def _pooled(side: SampleStatistics, other: SampleStatistics) -> SampleStatistics:
    """Raise a side's variance and autocorrelation time towards the other's, if those are higher.

    A run that happened to meet no long request or queue underestimates both its mean and its
    variance, so it would seem both fast and certain.
    """
    if not (side.variance and other.variance and other.mean):
        return side
    weight = other.count / (side.count + other.count)
    # A faster side is taken to have the other's coefficient of variation, and not its variance.
    other_variance = other.variance * min(side.mean / other.mean, 1.0) ** 2
    # The estimate of an autocorrelation time is noisy: independent times often give up to 2, where
    # the truth is 1. Subtracting 1 keeps the other side's noise from widening this side's interval.
    time = max(side.autocorrelation.time, other.autocorrelation.time - 1)
    return replace(
        side,
        variance=side.variance + weight * max(other_variance - side.variance, 0.0),
        autocorrelation=side.autocorrelation._replace(time=time),
    )


def _lower_bounds_for_mean(
    before: SampleStatistics, after: SampleStatistics, alpha: float
) -> tuple[float, float]:
    """Return lower bounds for the difference, by Welch, and for the ratio, by Fieller's theorem."""
    variances_of_means = [each.variance / each.effective_count for each in (before, after)]
    t = _critical_value(alpha, variances_of_means, (before, after))
    before_margin_squared, after_margin_squared = (t * t * each for each in variances_of_means)
    difference = after.mean - before.mean - sqrt(before_margin_squared + after_margin_squared)
    # Fieller's bound is the smaller root of a quadratic in the ratio. With these terms, it is:
    constant_term = after.mean**2 - after_margin_squared
    if constant_term <= 0:  # The later mean is not significantly above zero.
        return difference, 0.0
    discriminant = before_margin_squared * constant_term + before.mean**2 * after_margin_squared
    return difference, _ratio(constant_term, after.mean * before.mean + sqrt(discriminant))


def _lower_bounds_for_quantile(
    before: SampleStatistics, after: SampleStatistics, quantile: float, alpha: float
) -> tuple[float, float]:
    """Return lower bounds for the difference and the ratio, by inverting Mood's quantile test.

    They compare a higher rank of `before` with a lower rank of `after`. The gap between the ranks
    is the smallest that a likelihood-ratio test finds significant for two samples of one
    distribution.
    """
    n_before, n_after = before.effective_count, after.effective_count
    t = _critical_value(alpha, (1 / n_before, 1 / n_after), (before, after))
    weight = n_after / (n_before + n_after)

    def ranks(gap: float) -> tuple[float, float]:
        upper = min(max(quantile + gap * weight, gap), 1.0)
        return upper, upper - gap

    def is_significant(gap: float) -> bool:
        upper, lower = ranks(gap)
        pooled = upper - gap * weight
        log_ratio = n_before * _divergence(upper, pooled) + n_after * _divergence(lower, pooled)
        return 2 * log_ratio >= t * t

    too_small, significant = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        gap = (too_small + significant) / 2
        too_small, significant = (too_small, gap) if is_significant(gap) else (gap, significant)
    if significant == 1.0:
        return -inf, 0.0
    upper, lower = ranks(significant)
    # A continuity correction of half a request on each side, because ranks are whole numbers.
    most_before = before.upper_bound(upper + 0.5 / before.count)
    least_after = after.lower_bound(lower - 0.5 / after.count)
    return least_after - most_before, _ratio(least_after, most_before) if least_after else 0.0


def _divergence(p: float, q: float) -> float:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    return sum(a * log(a / b) for a, b in ((p, q), (1 - p, 1 - q)) if a > 0 and b > 0)


def _critical_value(
    alpha: float, variances: Sequence[float], sides: Sequence[SampleStatistics]
) -> float:
    """Return Student's t for a sum of the sides' estimated variances.

    Its degrees of freedom come from the Welch-Satterthwaite equation.
    """
    z = NormalDist().inv_cdf(1 - alpha)
    denominator = sum(
        variance**2 / max(side.autocorrelation.degrees_of_freedom, 1.0)
        for variance, side in zip(variances, sides, strict=True)
    )
    if not denominator:
        return z
    degrees = min(max(sum(variances) ** 2 / denominator, _MIN_DEGREES_OF_FREEDOM), 1e6)
    # A closed-form approximation of t from z, within 1.5% of the tables at our usual levels.
    return sqrt(degrees * (exp(z * z * (degrees - 1.5) / (degrees - 1) ** 2) - 1))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else inf
