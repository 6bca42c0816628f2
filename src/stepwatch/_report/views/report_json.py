"""The report as JSON. docs/report.md lists the fields."""

from typing import Any

from ..findings.sizes import SizeEffect
from ..model.causes import Blame, LoggedCause, Verdict
from ..model.parts import Part, Phase
from ..model.request import LoggedRequest
from ..model.traffic import COLUMNS, OUTPUT_TIMES, CauseRow, Outputs, Row, Summary, Tail

VERSION = 1


def model_json(summary: Summary) -> dict[str, Any]:
    total = summary.total
    return {
        "model_name": summary.model[0] or None,
        "model_version": summary.model[1] or None,
        "route": summary.route,
        "inference": summary.inference,
        "group": None if summary.group is None else {summary.grouped_by: summary.group},
        "verdict": _verdict_json(summary.verdict),
        "causes": list(map(_cause_json, summary.causes())),
        "source": summary.source,
        "requests": summary.requests,
        "errors": None if summary.outcomes is None else summary.outcomes.get("error", 0),
        "outcomes": summary.outcomes,
        "total": total and {"name": total.name, **_figures(total)},
        "parts": [
            {**_name_and_kind(row.part), **_figures(row), "share": row.share}
            for row in summary.rows
        ],
        **_outputs_json(summary.outputs),
        "routes": [{"route": r.name, **_figures(r), "share": r.share} for r in summary.routes],
        "bottleneck": _bottleneck_json(summary),
        "tail": summary.tail and _tail_json(summary.tail, summary.tail_causes()),
        "slowest": list(map(request_json, summary.slowest)),
        "notes": summary.notes,
    }


def request_json(request: LoggedRequest) -> dict[str, Any]:
    return {
        "request_id": request.id,
        "model_name": request.model[0] or None,
        "model_version": request.model[1] or None,
        "outcome": request.outcome,
        "total_seconds": request.total,
        "values": request.values or {},
        "parts": [
            {
                **_name_and_kind(span.part),
                "start_seconds": span.start,
                "duration_seconds": span.seconds,
                "depth": span.depth,
            }
            for span in request.spans()
        ],
        "causes": list(map(_logged_cause_json, request.causes)),
    }


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {
        "cause": verdict.cause,
        "share": verdict.share,
        **_code_json(verdict.blame or Blame("")),
        "sentence": verdict.sentence,
        "alarm": verdict.alarm,
    }


def _cause_json(row: CauseRow) -> dict[str, Any]:
    return {
        "cause": row.blame.cause,
        "mean_seconds": row.seconds,
        "share": row.share,
        "estimated": row.estimated,
        **_code_json(row.blame),
    }


def _logged_cause_json(entry: LoggedCause) -> dict[str, Any]:
    return {
        "cause": entry.cause,
        "root": entry.blame.cause,
        "seconds": entry.seconds,
        "during": entry.during,
        **_code_json(entry.blame),
        "stack": entry.stack,
    }


def _code_json(blame: Blame) -> dict[str, Any]:
    return {name: getattr(blame, name) for name in ("step", "route", "function", "file", "line")}


def _bottleneck_json(summary: Summary) -> dict[str, Any] | None:
    if row := summary.bottleneck:
        return {**_name_and_kind(row.part), "sentence": summary.bottleneck_sentence()}
    if summary.verdict.alarm:
        return {"name": None, "kind": None, "sentence": summary.bottleneck_sentence()}
    return None


def _tail_json(tail: Tail, causes: list[CauseRow]) -> dict[str, Any]:
    return {
        "verdict": tail.verdict and _verdict_json(tail.verdict),
        "causes": list(map(_cause_json, causes)),
        "cause": None if tail.cause is None else str(tail.cause),
        "sentence": tail.sentence(),
        "value": tail.size and _size_json(tail.size),
        "median_seconds": tail.median,
        "slowest_seconds": tail.slowest,
        "parts": [
            {**_name_and_kind(part), "median_seconds": median, "slowest_seconds": slowest}
            for part, (median, slowest) in tail.parts.items()
        ],
    }


def _size_json(size: SizeEffect) -> dict[str, Any]:
    behind, alone = size.small_seconds or (None, None)
    return {
        "name": size.name,
        "median": size.median,
        "slowest": size.slowest,
        "large_from": size.threshold,
        "large_share": size.large_share,
        "waiting_share": size.waiting_share,
        "small_behind_large_seconds": behind,
        "small_otherwise_seconds": alone,
    }


def _outputs_json(outputs: Outputs) -> dict[str, Any]:
    rows = {name.replace(" ", "_"): outputs.row(name) for name in OUTPUT_TIMES}
    return {
        **{key: row and _figures(row) for key, row in rows.items()},
        "tokens": round(outputs.tokens) or None,
        "tokens_per_second": outputs.tokens_per_second,
        "mean_batch_size": outputs.mean_batch_size,
    }


def _figures(row: Row) -> dict[str, Any]:
    times = zip(COLUMNS[1:], (row.mean, *row.quantiles), strict=True)
    return {
        "count": row.count,
        **{f"{column}_seconds": seconds for column, seconds in times},
        "estimated": row.estimated,
    }


def _name_and_kind(part: Part) -> dict[str, str]:
    return {"name": str(part), "kind": part.kind if isinstance(part, Phase) else "step"}
