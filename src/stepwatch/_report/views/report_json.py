"""The report as JSON. docs/reference/formats.md lists the fields."""

from collections.abc import Sequence
from math import ceil
from typing import Any

from ..compare.incidents import Contrast, Incident, find_incidents
from ..compare.limits import LimitCheck
from ..findings import Findings
from ..findings.capacity import Capacity
from ..findings.fixes import Fix
from ..findings.sizes import SizeEffect
from ..findings.tail import TailVerdict
from ..findings.verdict import Verdict
from ..formatting import date_and_time
from ..model.causes import CauseShare, CauseSite, LoggedCause
from ..model.parts import Part, Phase
from ..model.request import OUTPUT_TIMES, LoggedRequest
from ..model.times import QUANTILES, Times
from ..model.traffic import Outputs, Tail, Traffic
from ..wording import capacity as capacity_wording
from ..wording import compare as compare_wording
from ..wording import incidents as incident_wording
from ..wording import notes, terms
from ..wording import report as wording

VERSION = 1

_CODE_FIELDS = ("step", "route", "function", "file", "line")  # Of a `CauseSite`.


def model_json(findings: Findings) -> dict[str, Any]:
    traffic = findings.traffic
    total, outcomes = traffic.total, traffic.outcomes
    return {
        **identity_json(traffic),
        "inference": traffic.inference,
        "group": traffic.group and dict([traffic.group]),
        "verdict": _verdict_json(findings.verdict, wording.verdict(findings)),
        "causes": _causes_json(traffic.causes.mean.shares() if traffic.causes else []),
        "capacity": findings.capacity and capacity_json(findings.capacity),
        "fixes": [_fix_json(fix, findings.capacity) for fix in findings.fixes],
        "source": traffic.source.name,
        "requests": traffic.requests,
        "errors": None if outcomes is None else outcomes.get("error", 0),
        "outcomes": outcomes,
        "total": total and {"name": traffic.source.extent.value, **_times_json(total)},
        "parts": [
            {**part_json(each.part), **_times_json(each.times), "share": each.share}
            for each in traffic.parts
        ],
        **_outputs_json(traffic.outputs),
        "routes": [
            {"route": terms.route_name(each.part), **_times_json(each.times), "share": each.share}
            for each in (traffic.routes if len(traffic.routes) > 1 else ())
        ],
        "bottleneck": _bottleneck_json(findings),
        "tail": traffic.tail
        and findings.tail
        and _tail_json(traffic.tail, findings.tail, findings),
        "periods": list(map(_period_json, find_incidents(traffic))),
        "slowest": list(map(request_json, traffic.slowest)),
        "notes": list(map(notes.sentence, traffic.notes)),
    }


def identity_json(traffic: Traffic) -> dict[str, Any]:
    name, version = traffic.model
    return {"model_name": name or None, "model_version": version or None, "route": traffic.route}


def check_json(check: LimitCheck) -> dict[str, Any]:
    return {
        "limit": check.limit.text,
        **identity_json(check.traffic),
        "result": check.result,
        "sentence": compare_wording.check(check),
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
                **part_json(bar.part),
                "start_seconds": bar.start,
                "duration_seconds": bar.seconds,
                "depth": bar.depth,
            }
            for bar in request.waterfall()
        ],
        "causes": list(map(_logged_cause_json, request.causes or ())),
    }


def part_json(part: Part) -> dict[str, str]:
    return {"name": str(part), "kind": part.kind if isinstance(part, Phase) else "step"}


def code_json(site: CauseSite | None) -> dict[str, Any]:
    return {name: site and getattr(site, name) for name in _CODE_FIELDS}


def _verdict_json(verdict: Verdict | TailVerdict, sentence: str) -> dict[str, Any]:
    site = verdict.culprit.site if verdict.culprit else None
    return {
        "cause": site and site.cause,
        "share": verdict.share,
        **code_json(site),
        "resource": site and site.resource and site.resource._asdict(),
        "activity": site and site.activity,
        "sentence": sentence,
        "alarm": verdict.alarm,
    }


def capacity_json(capacity: Capacity) -> dict[str, Any]:
    bound, code, target = capacity.bound, capacity.code, capacity.target
    setup = capacity.load.demand.setup
    return {
        "requests_per_second": capacity.requests_per_second,
        "max_requests_per_second": capacity.max_requests_per_second,
        "utilization": capacity.utilization,
        "overloaded": capacity.overloaded,
        "limit": bound
        and {
            "kind": bound.resource.kind,
            "slots": bound.resource.size or capacity.load.demand.slots(bound.resource),
            **{name: code and getattr(code, name) for name in ("function", "file", "line")},
        },
        "target": target
        and {
            "requests_per_second": target.requests_per_second,
            "peak_requests_per_second": target.peak_requests_per_second,
            "replicas_for_peak": target.replicas_for_peak,
            "replicas_for_three_times_peak": target.replicas_for_three_times_peak,
            "sentence": capacity_wording.target(target, capacity),
        },
        "replicas": capacity.load.replicas,
        "workers": setup.workers,
        "cores": setup.cores,
        "sentence": capacity_wording.capacity(capacity),
    }


def _fix_json(fix: Fix, capacity: Capacity | None) -> dict[str, Any]:
    now = capacity and capacity.max_requests_per_second
    return {
        "action": fix.kind.action,
        "sentence": capacity_wording.fix(fix, capacity),
        "max_requests_per_second": now and fix.gain and now * fix.gain,
        "count": fix.count,
    }


def _causes_json(causes: Sequence[CauseShare]) -> list[dict[str, Any]]:
    return [
        {
            "cause": each.site.cause,
            "mean_seconds": each.seconds,
            "share": each.share,
            "estimated": each.estimated,
            **code_json(each.site),
        }
        for each in causes
    ]


def _logged_cause_json(entry: LoggedCause) -> dict[str, Any]:
    return {
        "cause": entry.cause,
        "root": entry.site.cause,
        "seconds": entry.seconds,
        "during": entry.during,
        **code_json(entry.site),
        "stack": entry.stack,
    }


def _bottleneck_json(findings: Findings) -> dict[str, Any] | None:
    if (part := findings.bottleneck.part) is not None:
        return {**part_json(part), "sentence": wording.bottleneck(findings)}
    if findings.verdict.alarm:
        return {"name": None, "kind": None, "sentence": wording.bottleneck(findings)}
    return None


def _tail_json(tail: Tail, verdict: TailVerdict, findings: Findings) -> dict[str, Any]:
    return {
        "verdict": _verdict_json(verdict, wording.tail_verdict(verdict, findings)),
        "causes": _causes_json(verdict.causes),
        "cause": None if verdict.part is None else str(verdict.part),
        "sentence": wording.tail_by_part(verdict, tail, findings),
        "value": verdict.size and _size_json(verdict.size),
        "median_seconds": tail.typical,
        "slowest_seconds": tail.slowest,
        "parts": [
            {**part_json(part), "median_seconds": typical, "slowest_seconds": slowest}
            for part, (typical, slowest) in tail.parts.items()
        ],
    }


def _period_json(incident: Incident) -> dict[str, Any]:
    def figures(contrast: Contrast | None) -> dict[str, float] | None:
        return contrast._asdict() if contrast else None

    part, cause, value = incident.part, incident.cause, incident.value
    return {
        "since": date_and_time(incident.period.start),
        "until": date_and_time(ceil(incident.period.end)),
        "requests": incident.requests,
        "sentence": incident_wording.incident(incident),
        "mean_seconds": figures(incident.mean),
        "failure_share": figures(incident.failures),
        "requests_per_second": figures(incident.rate),
        "part": part and {**part_json(part[0]), "mean_seconds": figures(part[1])},
        "cause": cause
        and {"cause": cause[0].cause, **code_json(cause[0]), "mean_seconds": figures(cause[1])},
        "value": value and {"name": value[0], "median": figures(value[1])},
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
    by_key = {name.replace(" ", "_"): outputs.times.get(name) for name in OUTPUT_TIMES}
    return {
        **{key: times and _times_json(times) for key, times in by_key.items()},
        "tokens": round(outputs.tokens) or None,
        "tokens_per_second": outputs.tokens_per_second,
        "mean_batch_size": outputs.mean_batch_size,
    }


def _times_json(times: Times | None) -> dict[str, Any]:
    return {
        "count": times and times.count,
        "mean_seconds": times and times.mean,
        **{f"{name}_seconds": times and times.quantile(each) for name, each in QUANTILES.items()},
        "estimated": bool(times and times.estimated),
    }
