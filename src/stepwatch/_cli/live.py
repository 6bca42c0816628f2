"""Reads a report's sources, and asks the live servers among them what they are doing now."""

from argparse import Namespace
from typing import NamedTuple

from .._live.publisher import KEPT_SECONDS
from .._report.findings import Findings
from .._report.findings.live import examine_live, examine_sample
from .._report.findings.open_requests import OpenFindings, find_open
from .._report.model.limit import LatencyTarget
from .._report.model.open_requests import LiveState
from .._report.model.traffic import Traffic
from .._report.read.live import LiveReader
from .._report.read.reader import LineReader
from .._report.read.sources import is_url
from .inputs import check_reading, read_each, selecting_reader


class Reading(NamedTuple):
    """What the sources hold.

    Attributes:
        reader: It has read the sources.
        sample: It has read the servers' recent requests. None unless every source has given some.
    """

    reader: LineReader
    sample: LineReader | None
    state: LiveState
    warnings: list[str]

    def examine(
        self, traffic: list[Traffic], target: LatencyTarget | None
    ) -> tuple[list[Findings], OpenFindings]:
        """Take the traffic that `reader` has, or some of it."""
        now = find_open(self.state, traffic)
        if self.reader is self.sample:
            models = examine_sample(traffic, target)
        else:
            sampled = self.sample.traffic() if self.sample else []
            models = examine_live(traffic, sampled, min(self.state.worker_counts or [0]), target)
        return list(map(now.qualify, models)), now


def read_live(sources: list[str], options: Namespace, seconds: float = KEPT_SECONDS) -> Reading:
    """`seconds` is how far back the servers' sample is to reach."""
    live = LiveReader(options.token, options.timeout)
    reader, sample = selecting_reader(options), selecting_reader(options)
    warnings = read_each(sources, reader, live.scrape_lines)
    are_all_urls = all(map(is_url, sources))
    has_sample = live.read_recent(sample, seconds if are_all_urls else 0) and are_all_urls
    if has_sample and (options.by or options.request or sample.selection.has_period):
        reader = sample  # A scrape cannot answer these options.
    warnings += live.warnings + check_reading(reader)
    return Reading(reader, sample if has_sample else None, live.state, warnings)
