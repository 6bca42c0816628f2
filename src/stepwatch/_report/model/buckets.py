"""The logarithmic buckets in which logged durations are counted.

Each is under 1% wide, so the mean of a bucket's values is within 1% of each of them.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from math import exp, log
from mmap import ACCESS_COPY, mmap

from .request import MAX_SECONDS

MIN_SECONDS = 1e-7  # Bucket 0 takes everything up to this.
SCALE = 101.0
OFFSET = 1 - log(MIN_SECONDS) * SCALE
BUCKET_COUNT = int(log(3 * MAX_SECONDS) * SCALE + OFFSET) + 1  # Two waits can add to a total.
BUCKETS_PER_BAR = 20  # Charts, and whatever must take less memory, count in these wider bars.
BAR_COUNT = BUCKET_COUNT // BUCKETS_PER_BAR + 1

MIN_REQUESTS_FOR_TAIL = 100
TYPICAL, SLOWEST = (
    (0.45, 0.55),
    (0.99, 1.0),
)  # The two groups that a tail compares, by quantile.


def bucket_of(seconds: float) -> int:
    return int(log(seconds) * SCALE + OFFSET) if seconds > MIN_SECONDS else 0


def lower_bound(bucket: int) -> float:
    return exp((bucket - OFFSET) / SCALE)


def bucket_arrays(count: int) -> "list[memoryview[float]]":
    """Return so many arrays of zeros, with one number for each bucket."""
    # An anonymous mapping takes memory only for the pages that are written to, and most durations
    # fall in a narrow range. The arrays are interleaved to share those pages.
    numbers = memoryview(mmap(-1, count * 8 * BUCKET_COUNT, access=ACCESS_COPY)).cast("d")
    return [numbers[index::count] for index in range(count)]


def weights_between(counts: Sequence[float], low: float, high: float) -> dict[int, float]:
    """Return a weight for each bucket that lies between two quantiles.

    A weighted sum of the buckets' sums is then the mean over the requests in that range. A bucket
    that lies only partly in the range counts in proportion.
    """
    weights = {}
    first_rank, last_rank = low * sum(counts), high * sum(counts)
    faster = 0.0
    for bucket, count in enumerate(counts):
        if count and (in_range := min(faster + count, last_rank) - max(faster, first_rank)) > 0:
            weights[bucket] = in_range / count / (last_rank - first_rank)
        faster += count
    return weights


def bar_array() -> "array[float]":
    """Return an array of zeros, with one number for each bar."""
    return array("d", bytes(8 * BAR_COUNT))


def weights_of_bars(counts: Sequence[float], weights: dict[int, float]) -> dict[int, float]:
    """Convert the weights of buckets, taking the requests within a bar to be alike."""
    bar_weights: defaultdict[int, float] = defaultdict(float)
    for bucket, weight in weights.items():
        first = bucket - bucket % BUCKETS_PER_BAR
        part_of_bar = counts[bucket] / sum(counts[first : first + BUCKETS_PER_BAR])
        bar_weights[bucket // BUCKETS_PER_BAR] += weight * part_of_bar
    return bar_weights


def weighted_sum(sums: Sequence[float], weights: dict[int, float]) -> float:
    return max(sum(sums[bucket] * weight for bucket, weight in weights.items()), 0.0)
