"""The unusual periods of a log, in the report's document."""

from collections.abc import Iterator

from ..compare.incidents import Incident, find_incidents
from ..model.traffic import Traffic
from ..wording import incidents as wording
from .document import Paragraph

_MAX_SHOWN = 5


def incident_paragraphs(traffic: Traffic) -> Iterator[Paragraph]:
    """Show the periods that cost the most, in order of time."""
    incidents = find_incidents(traffic)
    shown = sorted(incidents, key=_cost, reverse=True)[:_MAX_SHOWN]
    for each in sorted(shown, key=lambda each: each.period):
        yield Paragraph(wording.incident(each), tone="caution")
    if shown:
        yield Paragraph(wording.how_to_see_more(len(incidents) - len(shown)), "note")


def _cost(incident: Incident) -> tuple[float, float]:
    """Return the requests that failed, and the seconds that were lost, beyond the usual."""
    failures = incident.failures.rise if incident.failures else 0.0
    return incident.requests * failures, incident.requests * incident.mean.rise
