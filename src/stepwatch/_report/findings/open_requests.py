"""Adds up the workers' open requests, and finds what is wrong right now."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..._core.labels import UNKNOWN_MODEL
from ..model.open_requests import LiveState, OpenPlace, Withheld, WorkerStatus
from ..model.traffic import Traffic
from . import Findings

_SILENT_SECONDS = 3.0  # A worker publishes once a second.
# With only the gauge, a request's route is not known, so it must outlast every route's mean.
_LONG_SECONDS, _TIMES_THE_MEAN = 5.0, 10


@dataclass(frozen=True)
class OpenFindings:
    """What the servers are doing now.

    Attributes:
        places: Those of the workers that answer: the stuck ones first, and then the largest.
        unplaced, unplaced_oldest: The requests of which only gauges tell, and their oldest's age.
        unplaced_is_stuck: Whether that is far longer than requests take.
    """

    places: Sequence[OpenPlace]
    silent_workers: Sequence[WorkerStatus]
    withheld: Sequence[Withheld]
    is_known: bool
    unplaced: int
    unplaced_oldest: float
    unplaced_is_stuck: bool

    @property
    def count(self) -> int:
        return self.unplaced + sum(place.count_of_requests for place in self.places)

    @property
    def oldest(self) -> float:
        return max([self.unplaced_oldest, *(place.oldest for place in self.places)])

    @property
    def stuck(self) -> list[OpenPlace]:
        return [place for place in self.places if place.is_stuck]

    @property
    def alarm(self) -> bool:
        return bool(self.stuck or self.silent_workers or self.unplaced_is_stuck)

    def qualify(self, findings: Findings) -> Findings:
        """Withdraw the all-clear, which saw only finished requests, if anything is wrong now."""
        verdict = findings.verdict
        return findings._replace(
            verdict=replace(verdict, all_clear=False) if self.alarm else verdict
        )

    def of_section(self, traffic: Traffic, sections: Sequence[Traffic]) -> "OpenFindings":
        """Leave out the requests that are known to belong to another section of the report."""
        routes_with_no_model = {
            route.part for each in sections if not each.inference for route in each.routes
        }

        def may_belong(place: OpenPlace) -> bool:
            if not traffic.inference:
                return any(place.site.route == route.part for route in traffic.routes)
            is_its_model = place.model in (None, UNKNOWN_MODEL, traffic.model)
            return is_its_model and place.site.route not in routes_with_no_model

        return replace(self, places=list(filter(may_belong, self.places)))


def find_open(state: LiveState, sections: Sequence[Traffic]) -> OpenFindings:
    answering = [worker for worker in state.workers if worker.age < _SILENT_SECONDS]
    longest_mean = max((each.mean for each in sections), default=0.0)
    oldest = state.oldest if state.in_flight else 0.0  # That gauge can be a second out of date.
    return OpenFindings(
        _merged(place for worker in answering for place in worker.places),
        [worker for worker in state.workers if worker.age >= _SILENT_SECONDS],
        [reason for reason in Withheld if reason in state.withheld],
        is_known=bool(state.workers) or state.in_flight is not None,
        unplaced=state.in_flight or 0,
        unplaced_oldest=oldest,
        unplaced_is_stuck=oldest >= max(_LONG_SECONDS, _TIMES_THE_MEAN * longest_mean),
    )


def _merged(places: Iterable[OpenPlace]) -> list[OpenPlace]:
    merged: dict[object, OpenPlace] = {}
    for place in sorted(places, key=lambda each: -each.quiet):
        key = place.site, place.model, place.is_stuck
        if first := merged.get(key):
            place = first._replace(
                count_of_requests=first.count_of_requests + place.count_of_requests,
                oldest=max(first.oldest, place.oldest),
                usual=max(filter(None, (first.usual, place.usual)), default=None),
            )
        merged[key] = place
    return sorted(merged.values(), key=lambda each: (not each.is_stuck, -each.count_of_requests))
