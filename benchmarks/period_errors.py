"""How often the report finds an unusual period in steady traffic, and how often a true one.

python benchmarks/period_errors.py [RUNS]

The traffic has the shapes of compare_errors.py, at 5 requests a second. In a true period, a fifth
of the requests, and at most 400, take three times as long. All is seeded.
"""

import random
import sys

import compare_errors
import numpy as np

from stepwatch._report.compare.periods import find_periods
from stepwatch._report.model.table import CELL, ROW, RequestTable

SIZES = (200, 500, 3000)


def table_of(seconds):
    rows = np.zeros(len(seconds), ROW)
    rows["total"], rows["weight"], rows["arrived_at"] = seconds, 1, np.arange(len(seconds)) / 5
    return RequestTable(rows, np.zeros(0, CELL), [])


def shares_found(shape, runs):
    """Return the share of steady runs with a period, and the share of true periods found."""
    false = true = 0
    for seed in range(runs):
        seconds = np.sum(list(shape(random.Random(seed), 1)), axis=1)
        false += bool(find_periods(table_of(seconds)))
        start, length = len(seconds) // 2, min(len(seconds) // 5, 400)
        seconds[start : start + length] *= 3
        table = table_of(seconds)
        true += any(each.mask(table)[start + length // 2] for each in find_periods(table))
    return false / runs, true / runs


def main(runs=50):
    print(f"In %: false periods, and true ones found, in logs of {SIZES} requests.\n")
    for name, shape in compare_errors.SHAPES.items():
        shares = []
        for size in SIZES:
            compare_errors.REQUESTS = size
            shares += shares_found(shape, int(runs))
        print(f"{name:24}", *(f"{100 * share:6.0f}" for share in shares), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
