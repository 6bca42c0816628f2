"""The open requests, as blocks of a document and as JSON."""

from typing import Any

from ..findings.open_requests import OpenFindings
from ..model.open_requests import OpenPlace
from ..wording import open_requests as wording
from ..wording import terms
from .document import Paragraph, Section, TableColumn, TableRow, TextTable

_MAX_ROWS = 10
_COLUMNS = [
    TableColumn("open"),
    TableColumn("oldest"),
    TableColumn("cause", "text"),
    TableColumn("at", "text"),
    TableColumn("for example", "id"),
]


def open_section(found: OpenFindings) -> Section:
    blocks: list[Paragraph | TextTable] = [
        Paragraph(sentence, "verdict", "alarm") for sentence in wording.alarms(found)
    ]
    if found.places:
        blocks.append(TextTable(_COLUMNS, [list(map(_row, found.places[:_MAX_ROWS]))]))
    return Section("Right now", wording.summary(found), blocks)


def how_to_see_more(found: OpenFindings) -> list[Paragraph]:
    return [Paragraph(wording.HOW_TO_SEE_MORE[reason], "note") for reason in found.withheld]


def _row(place: OpenPlace) -> TableRow:
    count, site = f"{place.count_of_requests:,}", place.site
    cells = count, wording.age(place.oldest), site.cause, terms.code(site), place.request_id
    return TableRow(cells, "bad" if place.is_stuck else "")


def open_json(found: OpenFindings) -> dict[str, Any] | None:
    if not found.is_known:
        return None
    sentences = wording.alarms(found) or [wording.summary(found)]
    sentences += [wording.HOW_TO_SEE_MORE[reason] for reason in found.withheld]
    return {
        "count": found.count,
        "oldest_seconds": found.oldest if found.count else None,
        "alarm": found.alarm,
        "sentence": " ".join(sentences),
        "causes": list(map(_place_json, found.places)),
        "silent_workers": [
            {"worker": each.name, "seconds": each.age} for each in found.silent_workers
        ],
    }


def _place_json(place: OpenPlace) -> dict[str, Any]:
    site = place.site
    return {
        **{name: getattr(site, name) for name in ("cause", "step", "route")},
        **{name: getattr(site, name) for name in ("function", "file", "line")},
        "resource": site.resource and site.resource._asdict(),
        "stack": place.stack,
        "count": place.count_of_requests,
        "oldest_seconds": place.oldest,
        "stuck": place.is_stuck,
        "request_id": place.request_id,
    }
