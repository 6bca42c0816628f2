"""Resident memory over a million requests, one in ten of them to a new made-up model."""

import asyncio
import sys

import psutil

import apps
from measure import post, verdict


async def main():
    app, sizes = apps.stepwatch(), []
    for n in range(1, 1_000_001):
        await post(app, apps.PATH if n % 10 else f"/v1/models/made-up-{n}:predict")
        if n % 100_000 == 0:
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    print("MiB after each 100,000 requests:", " ".join(f"{size:.1f}" for size in sizes))
    return verdict("Last / first", sizes[-1] / sizes[0], 1.01)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
