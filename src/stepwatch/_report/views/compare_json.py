"""A comparison as JSON. docs/compare.md lists the fields."""

from math import isfinite
from typing import Any

from ..compare.comparison import CONFIDENCE, FALL, RISE, STATISTICS, Change, Comparison
from ..compare.limits import Check
from ..model.causes import Blame
from ..model.parts import Part
from ..model.traffic import Summary
from ..wording import compare as wording
from .report_json import _code_json, _name_and_kind

VERSION = 1


def document(
    comparisons: list[Comparison], checks: list[Check], warnings: list[str]
) -> dict[str, Any]:
    return {
        "stepwatch_compare": VERSION,
        "confidence": CONFIDENCE,
        "models": list(map(_comparison_json, comparisons)),
        "limits": list(map(check_json, checks)),
        "notes": wording.general_notes(comparisons),
        "warnings": warnings,
    }


def check_json(check: Check) -> dict[str, Any]:
    return {
        "limit": check.limit.text,
        **_model_json(check.summary),
        "result": check.result,
        "sentence": check.sentence(),
    }


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    verdict = wording.verdict(comparison)
    before, after = (
        {
            **_model_json(side.summary),
            "source": side.summary.source,
            "requests": side.summary.requests,
            "outcomes": side.summary.outcomes,
        }
        for side in comparison.sides
    )
    totals = comparison.totals
    return {
        "before": before,
        "after": after,
        "verdict": {
            "result": verdict.result,
            "part": None if verdict.part is None else _name_and_kind(verdict.part),
            "cause": verdict.blame and verdict.blame.cause,
            **_code_json(verdict.blame or Blame("")),
            "sentence": verdict.sentence,
        },
        "extent": comparison.extent.name.lower(),
        "blocked_loop": comparison.blocked_side if comparison.moved_wait else None,
        "total": {name: _change_json(totals.get(name)) for name in STATISTICS},
        "parts": [_part_json(comparison, part) for part in comparison.parts],
        "causes": [
            {
                "cause": name,
                **_code_json(wording.culprit(comparison, name)),
                "per_request": _change_json(change),
            }
            for name, change in comparison.causes.items()
        ],
        "notes": comparison.notes(),
    }


def _model_json(summary: Summary) -> dict[str, Any]:
    name, version = summary.model
    return {"model_name": name or None, "model_version": version or None, "route": summary.route}


def _part_json(comparison: Comparison, part: Part) -> dict[str, Any]:
    pair = comparison.durations(part)
    has_quantiles = pair and pair.before.buckets and pair.after.buckets
    durations = {
        name: _change_json(pair.change(q)) if pair and (q is None or has_quantiles) else None
        for name, q in STATISTICS.items()
    }
    return {
        **_name_and_kind(part),
        "per_request": _change_json(comparison.parts[part]),
        **durations,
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
