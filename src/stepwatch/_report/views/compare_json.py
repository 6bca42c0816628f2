"""A comparison as JSON. docs/reference/compare-json.md lists the fields."""

from math import isfinite
from typing import Any

from ..compare.comparison import CONFIDENCE, FALL, RISE, STATISTICS, Change, Comparison, RateChange
from ..compare.limits import LimitCheck
from ..compare.verdict import find_change_verdict
from ..model.parts import Part
from ..wording import compare as wording
from ..wording import notes
from .report_json import capacity_json, check_json, code_json, identity_json, part_json

VERSION = 1


def compare_json(
    comparisons: list[Comparison], warnings: list[str], checks: list[LimitCheck]
) -> dict[str, Any]:
    return {
        "stepwatch_compare": VERSION,
        "confidence": CONFIDENCE,
        "models": list(map(_comparison_json, comparisons)),
        "limits": list(map(check_json, checks)),
        "notes": wording.general_notes(comparisons),
        "warnings": warnings,
    }


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    verdict = find_change_verdict(comparison)
    before, after = (
        {
            **identity_json(side.traffic),
            "source": side.source.name,
            "requests": side.traffic.requests,
            "outcomes": side.traffic.outcomes,
            "requests_per_second": side.requests_per_second,
            "capacity": side.capacity and capacity_json(side.capacity),
        }
        for side in comparison.sides
    )
    totals = comparison.totals
    return {
        "before": before,
        "after": after,
        "verdict": {
            "result": verdict.result,
            "part": None if verdict.part is None else part_json(verdict.part),
            "cause": verdict.site and verdict.site.cause,
            **code_json(verdict.site),
            "sentence": wording.verdict(comparison, verdict),
        },
        "extent": comparison.extent.name.lower(),
        "blocked_loop": comparison.blocked_side if comparison.moved_wait else None,
        "total": {name: _change_json(totals.get(name)) for name in STATISTICS},
        "rate": comparison.rate and _rate_json(comparison.rate),
        "parts": [_part_change_json(comparison, part) for part in comparison.parts],
        "causes": [
            {
                "cause": name,
                **code_json(comparison.site_of(name)),
                "per_request": _change_json(change),
            }
            for name, change in comparison.causes.items()
        ],
        "functions": [
            {
                **code_json(each.site),
                "wait": each.key.wait,
                "status": each.status,
                "per_request": _change_json(each.change),
            }
            for each in comparison.functions
        ],
        "notes": list(map(notes.sentence, comparison.notes())),
    }


def _rate_json(rate: RateChange) -> dict[str, Any]:
    result = {RISE: "faster", FALL: "slower"}.get(rate.speed_direction, "no_clear_change")
    return {
        "change": rate.relative,
        "interval": [each if isfinite(each) else None for each in rate.interval],
        "clients": rate.clients,
        "result": result if rate.clients else "cannot_tell",
    }


def _part_change_json(comparison: Comparison, part: Part) -> dict[str, Any]:
    pair = comparison.durations(part)
    changes = pair.changes() if pair else {}
    return {
        **part_json(part),
        "per_request": _change_json(comparison.parts[part]),
        **{name: _change_json(changes.get(name)) for name in STATISTICS},
    }


def _change_json(change: Change | None) -> dict[str, Any] | None:
    if change is None:
        return None
    bounds = [each if isfinite(each) else None for each in change.interval]
    undecided = "cannot_tell" if change.may_be_moved_wait else "no_clear_change"
    return {
        "before_seconds": change.before,
        "after_seconds": change.after,
        "change_seconds": change.seconds,
        "interval_seconds": bounds[:2],
        "change": change.relative,
        "interval": bounds[2:],
        "result": {RISE: "slower", FALL: "faster"}.get(change.direction, undecided),
    }
