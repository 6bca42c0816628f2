"""What live servers say of the requests that have not ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ..._scrape import endpoint
from .causes import CauseSite, StackFrame
from .request import Model


class OpenPlace(NamedTuple):
    """Open requests to one route that are at one line of code. Times are in seconds."""

    site: CauseSite
    """Its route is the requests' own."""
    model: Model | None
    """None if it is not known yet."""
    is_stuck: bool
    count_of_requests: int
    oldest: float
    quiet: float
    """The longest that any of them has gone without sending or receiving anything."""
    usual: float | None
    """What most of the route's requests take at most. None if none has succeeded."""
    request_id: str
    """That of the quietest, as the stack is."""
    stack: tuple[StackFrame, ...]


class WorkerStatus(NamedTuple):
    """What one worker last published, `age` seconds ago."""

    name: str
    age: float
    places: Sequence[OpenPlace]


class Withheld(Enum):
    """Why a server gave no more than its scrape."""

    NEEDS_TOKEN = endpoint.LIVE_NEEDS_TOKEN
    NEEDS_DIAGNOSIS = endpoint.LIVE_NEEDS_DIAGNOSIS
    NOT_OFFERED = None


@dataclass
class LiveState:
    """All the servers that a report has asked.

    Attributes:
        worker_counts: How many workers each server has now.
        in_flight, oldest: From the gauges of the servers that gave only a scrape. `in_flight` is
            None if they have no such gauge.
    """

    workers: list[WorkerStatus] = field(default_factory=list)
    worker_counts: list[int] = field(default_factory=list)
    withheld: set[Withheld] = field(default_factory=set)
    in_flight: int | None = None
    oldest: float = 0.0
