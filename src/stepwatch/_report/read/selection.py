"""Which logged requests are taken, and how they are grouped: --since, --until, --split and --by."""

import re
import time
from argparse import ArgumentTypeError
from contextlib import suppress
from datetime import date, datetime
from datetime import time as time_of_day
from math import inf
from typing import Any

from ..errors import CommandError
from ..formatting import date_and_time, pluralize
from ..model.request import MAX_NAME_LENGTH

NO_GROUP = "(none)"

_KEYS = ("route", "worker", "method", "status", "outcome")  # Of a JSON line, beside its labels.
_MAX_LABEL_NAMES = 30  # That a message offers.
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([SMHD])(?:\s+AGO)?")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?")
_find_timestamp = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
).search


def parse_moment(text: str) -> float:
    """Return the Unix time for an age, a time of today, or a date with or without a time."""
    cleaned = " ".join(text.upper().split()).replace(" UTC", "Z")
    if age := _AGE.fullmatch(cleaned):
        return max(time.time() - float(age[1]) * _SECONDS_PER_UNIT[age[2].lower()], 0.0)
    with suppress(ValueError, OverflowError):
        if _TIME_OF_DAY.fullmatch(cleaned):
            clock = time_of_day.fromisoformat("0" * (cleaned[1] == ":") + cleaned)
            return datetime.combine(date.today(), clock).timestamp()
        if 1970 <= (moment := datetime.fromisoformat(cleaned)).year < 3000:
            return moment.timestamp()
    raise ArgumentTypeError(
        "give an age such as 15m, a time of today such as 14:30, or a date and time such as "
        f"2026-01-05T14:30:00Z, not {text!r}"
    )


def time_in(prefix: str) -> float | None:
    """Return the Unix time in the text before a line's record. One with no zone is local."""
    if timestamp := _find_timestamp(prefix):
        try:
            moment = datetime.fromisoformat(timestamp[0])
        except ValueError:
            return None
        if 1971 <= moment.year < 2900:
            return moment.timestamp()
    return None


class Selection:
    """A period and a grouping, and what they met in the logs. By default it takes everything.

    Args:
        by: A label, or one of `_KEYS`.
        since, until: In Unix time.
        split_side: With --split, "before" or "after". Messages then speak of that option.
    """

    def __init__(
        self,
        by: str | None = None,
        since: float | None = None,
        until: float | None = None,
        split_side: str | None = None,
    ) -> None:
        self.by = by and by.strip()
        self._split_side = split_side
        self.has_period = since is not None or until is not None
        self._since, self._until = -inf if since is None else since, inf if until is None else until
        if self._since >= self._until:
            raise CommandError(
                "--split must lie between --since and --until."
                if split_side
                else "--since must be earlier than --until."
            )
        self._earliest, self._latest = inf, -inf
        self._taken_count = self._untimed_count = 0
        self._found_group = False
        self._label_names: set[str] = set()

    def takes(self, at: float | None) -> bool:
        """Tell whether something that happened at this time, if that is known, is wanted."""
        if not self.has_period:
            return True
        if at is None:
            self._untimed_count += 1
            return False
        self._earliest, self._latest = min(self._earliest, at), max(self._latest, at)
        is_inside = self._since <= at < self._until
        self._taken_count += is_inside
        return is_inside

    def group_of(self, line: dict[str, Any], worker: str | None) -> str:
        """Return a decoded JSON line's value of `by`."""
        assert self.by
        labels, key = line["labels"], self.by.lower()
        if key == "worker" and self.by not in labels:
            value = worker
        elif key in _KEYS and self.by not in labels:
            value = line.get(key)
        else:
            value = labels.get(self.by, labels.get(key))
        if value is not None:
            self._found_group = True
        elif len(self._label_names) < _MAX_LABEL_NAMES:
            self._label_names.update(name[:MAX_NAME_LENGTH] for name in list(labels)[:30])
        return NO_GROUP if value in (None, "") else str(value)[:MAX_NAME_LENGTH]

    def check(self, *, has_scrape: bool) -> list[str]:
        """Raise CommandError if the options do not fit what was read. Else return warnings."""
        if self._split_side and has_scrape:
            raise CommandError(
                "a scrape has no times, so --split takes only logs. Compare a scrape from before "
                "the moment with one from after it."
            )
        if self.has_period and has_scrape:
            raise CommandError(
                "a scrape has no times, so --since and --until take only logs. For the recent "
                "traffic at a URL, use --watch."
            )
        lines = pluralize(self._untimed_count, "line")
        no_time = f"{lines} with no time in front, such as 2026-01-05 14:30:00"
        if self.has_period and not self._taken_count and self._earliest < inf:
            period = f"{self._split_side} --split" if self._split_side else "in that period"
            raise CommandError(
                f"no request is {period}. The logs run from {date_and_time(self._earliest)} "
                f"to {date_and_time(self._latest)}."
            )
        if self.has_period and not self._taken_count and self._untimed_count:
            options = "--split" if self._split_side else "--since and --until"
            raise CommandError(f"{options} cannot place the {no_time}.")
        if self.by is not None and not self._found_group:
            if not self._label_names:
                raise CommandError(
                    "--by needs Stepwatch's JSON lines, which log_file= or `stepwatch run --log` "
                    "writes."
                )
            names = sorted({*_KEYS, *self._label_names} - {self.by})
            raise CommandError(f"no request has {self.by!r}. --by takes: {', '.join(names)}.")
        return [f"Left out: {no_time}."] if self._untimed_count else []
