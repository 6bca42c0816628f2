"""Prometheus's exponential buckets, which a histogram can keep beside its classic ones.

There are 1,280 of them, and a series uses few. So they are stored in *pages*: a page holds the 32
buckets of one power of two, and is made when a value first falls in it.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache
from math import inf

from .spec import Spec

SCHEMA = 5
"""Exponential bucket `i` holds the values above 2 ** ((i - 1) / 32), and up to 2 ** (i / 32)."""

PAGE_SIZE = 2**SCHEMA
ZERO_BUCKET = -20 * PAGE_SIZE
"""The first bucket. It holds everything up to its upper bound, just under a microsecond."""

_LAST_BUCKET = 20 * PAGE_SIZE  # It also holds everything above its upper bound of 12 days.
_GROUP_PREFIX = "pages:"  # Pages have a group of their own, so that no exporter shows them.

Place = tuple[int, int, int]
"""Where a value is counted: its page's power of two, its cell there, and its classic bucket."""


def upper_bound(bucket: int) -> float:
    """Return the upper bound of an exponential bucket."""
    return float(2 ** (bucket / PAGE_SIZE))


def pages_of(histogram: Spec) -> Spec:
    """Return the family of a histogram's pages. The last label is the page's power of two."""
    labels, group = (*histogram.labels, "page"), _GROUP_PREFIX + histogram.group
    return replace(histogram, kind="pages", labels=labels, limits=(), group=group, width=PAGE_SIZE)


def histogram_of(pages: Spec) -> Spec:
    """Return the histogram that a family of pages belongs to."""
    group = pages.group.removeprefix(_GROUP_PREFIX)
    return replace(pages, kind="histogram", labels=pages.labels[:-1], group=group, width=1)


@lru_cache(maxsize=64)
def layout(classic_bounds: tuple[float, ...], exponential: bool) -> tuple[list[float], list[Place]]:
    """Return the bounds of both kinds in order, and the place of the values up to each bound.

    One binary search among the bounds then finds both of a value's buckets.
    """
    exponential_bounds = [*map(upper_bound, range(ZERO_BUCKET, _LAST_BUCKET))] * exponential
    bounds = sorted({*classic_bounds, *exponential_bounds})
    places: list[Place] = []
    for bound in (*bounds, inf):
        page, cell = divmod(ZERO_BUCKET + bisect_left(exponential_bounds, bound), PAGE_SIZE)
        places.append((page, cell, bisect_left(classic_bounds, bound)))
    return bounds, places
