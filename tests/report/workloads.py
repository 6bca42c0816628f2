"""Seeded simulations of servers, as JSON lines with a value `words`."""

import heapq
import random

from report.diagnosed import line


def two_sizes(chance):
    return chance.randint(1100, 1300) if chance.random() < 0.02 else chance.randint(80, 120)


def many_sizes(chance):
    return round(chance.lognormvariate(4.6, 1)) + 1


def served(seed, count, work, *, sizes=two_sizes, threads=1, load=0.4, bursts=False, pause_ms=0):
    """Return the lines of a server whose threads share one queue, in the order that they end.

    `work` takes the random source and the words, and returns ms. `load` is for work of 10 ms.
    Every request also has a value that has no effect, `user`, and bytes that follow its words.
    """
    chance = random.Random(seed)
    free_at, now, pause_at, ended = [0.0] * threads, 0.0, 1500.0, []
    for number in range(count):
        rate = load / 10 * (8 if bursts and number % 200 < 30 else 1)
        now += chance.expovariate(rate)
        words = sizes(chance)
        start = max(now, heapq.heappop(free_at))
        ms = work(chance, words) * chance.lognormvariate(0, 0.1)
        if pause_ms and start > pause_at + pause_ms:
            pause_at += 4000
        if pause_ms and start + ms > pause_at:  # All that are open wait for its end.
            ms += pause_at + pause_ms - max(start, pause_at)
        heapq.heappush(free_at, start + ms)
        entry = line(ms=start + ms - now, steps={"predict": ms}, at=now / 1000)
        entry["steps"][0]["start_seconds"] = entry["queue_seconds"] = (start - now) / 1000
        entry["values"] = {"user": many_sizes(chance), "words": words}
        entry |= {"request_bytes": 6 * words + chance.randint(0, 40), "reply_bytes": 20}
        ended.append((start + ms, number, entry))
    return [entry for *_, entry in sorted(ended)]


def by_size(chance, words):
    return words / 10


def fixed(chance, words):
    return 10


def stalls(chance, words):
    return 200 if chance.random() < 0.02 else 10


def mostly_stalls(chance, words):
    return stalls(chance, words) + words / 200


NO_VALUE_EXPLAINS = {
    "queue": {"work": fixed, "load": 0.8},
    "bursts": {"work": fixed, "bursts": True, "sizes": many_sizes},
    "stalls": {"work": stalls, "threads": 64, "load": 20},
    "stalls in a queue": {"work": stalls, "sizes": many_sizes},
    "pauses": {"work": fixed, "threads": 999, "load": 2, "pause_ms": 300},
    "stalls beside a small effect": {"work": mostly_stalls, "threads": 64},
}
NOBODY_WAITS = {
    "two sizes": {"work": by_size, "threads": 64},
    "two sizes, busy": {"work": by_size, "threads": 999, "load": 20},
    "many sizes": {"work": by_size, "threads": 64, "sizes": many_sizes},
    "bursts": {"work": by_size, "threads": 999, "bursts": True},
}
SMALL_ONES_WAIT = {
    "two sizes": {"work": by_size},
    "two sizes, busy": {"work": by_size, "load": 0.6},
    "many sizes": {"work": by_size, "sizes": many_sizes, "load": 0.25},
}
