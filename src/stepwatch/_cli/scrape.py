"""Stepwatch's, KServe's and TorchServe's Prometheus samples."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from .request import BEFORE, OUTSIDE, QUEUE, WORKER, position
from .summary import QUANTILES, Row, Summary
from .text import Refusal

MAX_SUMS = 200_000
_STEP, _REQUEST, _QUEUE = (f"stepwatch_{n}_duration_seconds" for n in ("step", "request", "queue"))
_BATCH = "stepwatch_batch_size"
_KSERVE = {f"request_{n}_seconds": n for n in ("preprocess", "explain", "predict", "postprocess")}
_TS_COUNT = "ts_inference_requests_total"
_TS_TIME, _TS_QUEUE = (f"ts_{n}_latency_microseconds" for n in ("inference", "queue"))

_FAMILY = "|".join([_STEP, _REQUEST, _QUEUE, _BATCH, *_KSERVE, _TS_COUNT, _TS_TIME, _TS_QUEUE])
SAMPLE = re.compile(
    rf"\s*(?:# TYPE (?:{_FAMILY}) |({_FAMILY})(?:_(bucket|count|sum|total))?\s*\{{)"
)
_REST = re.compile(r'((?:\s*\w++="(?:[^"\\]|\\.)*+"\s*,?)*+)\s*\}\s+(\S+)')
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')

# model name, version, family, step or outcome, and a bucket's bound or "count" or "sum"
Key = tuple[str, str, str, str, float | str]
Cells = dict[float | str, float]


@dataclass
class Scrape:
    """Samples, added up over hosts, routes and every other label that the report does not show."""

    sums: dict[Key, float] = field(default_factory=dict)
    series: Counter[Key] = field(default_factory=Counter)  # how many samples are in each sum

    def read(self, start: re.Match[str]) -> None:
        """Take a line that matched `SAMPLE`."""
        family, suffix = start.groups()
        if not family:  # A TYPE line: all that a server shows before its first request.
            return
        rest = _REST.match(start.string, start.end())
        if not rest or not 0 <= (value := float(rest[2])) < 1e30:
            raise ValueError(start.string)
        labels = dict(_LABEL.findall(rest[1]))
        if not labels.get("model_name"):  # a health check, or the like
            return
        name, version, detail = (
            re.sub(r"\\(.)", lambda found: found[1].replace("n", "\n"), labels.get(label, ""))[:200]
            for label in ("model_name", "model_version", "step" if family == _STEP else "outcome")
        )
        cell = float(labels["le"]) if suffix == "bucket" else suffix if suffix == "count" else "sum"
        key = name, version, family, detail, cell
        self.sums[key] = self.sums.get(key, 0.0) + value
        self.series[key] += 1
        if len(self.sums) > MAX_SUMS:
            raise Refusal(f"the scrape has over {MAX_SUMS:,} buckets of distinct models and steps.")

    def since(self, earlier: "Scrape") -> "Scrape | None":
        """Return what was added since then, or None if the counts have started again."""
        if any(self.sums.get(key, 0.0) < value * (1 - 1e-9) for key, value in earlier.sums.items()):
            return None
        added = {key: max(sum - earlier.sums.get(key, 0.0), 0.0) for key, sum in self.sums.items()}
        return Scrape(added, self.series)

    def summaries(self) -> list[Summary]:
        models: dict[tuple[str, str], dict[tuple[str, str], Cells]] = defaultdict(dict)
        for key, value in self.sums.items():
            # Where servers differ in their buckets, only the bounds that all have add up.
            if isinstance(key[4], str) or self.series[key] == self.series[*key[:4], "count"]:
                models[key[:2]].setdefault(key[2:4], {})[key[4]] = value
        # Stepwatch shows the same requests under KServe's and TorchServe's names too.
        ours = {key[0] for key in self.sums if key[2] in (_STEP, _REQUEST)}
        found = []
        for model, families in models.items():
            for read in [_ours] if model[0] in ours else [_kserve, _torchserve]:
                summary = read(model, families)
                if summary.requests or any(row.count for row in summary.rows):
                    found.append(summary)
        return found


def _ours(model: tuple[str, str], families: dict[tuple[str, str], Cells]) -> Summary:
    ends = {key[1]: cells for key, cells in families.items() if key[0] == _REQUEST and cells}
    outcomes = {name: int(cells["count"]) for name, cells in ends.items() if cells.get("count")}
    requests = sum(outcomes.values())
    names = {key: key[1] for key in families if key[0] == _STEP} | {(_QUEUE, ""): QUEUE}
    rows = _rows(names, families, requests)
    if not requests:
        note = "These steps ran outside requests, or in other models' requests."
        return Summary(model, "metrics", None, None, None, rows, [note])
    common = set.intersection(*map(set, ends.values()))
    total = _row("total", {at: sum(cells[at] for cells in ends.values()) for at in common})
    # The legacy counter is the time before steps plus the queue, but of ok requests only.
    queue = families.get((_QUEUE, ""), {}).get("sum", 0.0)
    ok, legacy = outcomes.get("ok", 0), families.get((_TS_QUEUE, ""))
    if legacy and ok and (ok == requests or not queue):
        before = max(legacy.get("sum", 0.0) / 1e6 - queue, 0.0)
        rows.append(Row(BEFORE, ok, before / ok, own=before / requests))
    summary = Summary(model, "metrics", requests, outcomes, total, rows)
    if _weigh_batches(summary, families.get((_BATCH, ""), {})):
        rest = (total.mean or 0.0) - sum(row.own or 0.0 for row in rows)
        rows.append(Row(OUTSIDE, None, max(rest, 0.0), own=max(rest, 0.0)))
        summary.share_out(total.mean or 0.0, -rest)
    return summary


def _weigh_batches(summary: Summary, sizes: Cells) -> bool:
    """Count a batch's steps for each of its requests. False if no step can be told to be one."""
    batches, members = sizes.get("count", 0.0), sizes.get("sum", 0.0)
    if not batches or members <= batches:
        return True
    # A scrape can fall between a batch's start and its requests' ends.
    margin = min(1 + batches / 20, (members - batches) / 2)
    rows = [
        r for r in summary.rows if not position(r.name) and abs((r.count or 0) - batches) < margin
    ]
    for row in rows:
        row.own = (row.own or 0.0) * members / batches
    summary.notes.append(
        f"The shares are estimates: {', '.join(row.name for row in rows)} ran once a batch, and "
        f"counts for each of a batch's {members / batches:.1f} requests."
        if rows
        else "A scrape does not tell which steps ran in batches, so it gives no shares."
    )
    return bool(rows)


def _kserve(model: tuple[str, str], families: dict[tuple[str, str], Cells]) -> Summary:
    names = {(family, ""): name for family, name in _KSERVE.items()}
    requests = int(max(families.get(key, {}).get("count", 0) for key in names))
    rows = _rows(names, families, requests)
    note = "KServe counts no errors and times only its steps, so shares are of the steps' time."
    summary = Summary(model, "KServe's metrics", requests, None, None, rows, [note])
    summary.share_out(sum(row.own or 0.0 for row in rows), 0.0)
    return summary


def _torchserve(model: tuple[str, str], families: dict[tuple[str, str], Cells]) -> Summary:
    requests, total, queue = (
        families.get((family, ""), {}).get("sum") for family in (_TS_COUNT, _TS_TIME, _TS_QUEUE)
    )
    summary = Summary(model, "TorchServe's metrics", int(requests or 0), None, None, [])
    if requests and total:
        mean = total / 1e6 / requests
        summary.total = Row("total", None, mean)
        if queue is not None:
            wait = min(queue, total) / 1e6 / requests
            parts = {QUEUE: wait, WORKER: mean - wait}
            summary.rows = [Row(name, None, each, own=each) for name, each in parts.items()]
        summary.share_out(mean, 0.0)
        summary.notes.append(
            "TorchServe counts a failed request as taking no time, in these means."
        )
    return summary


def _rows(
    names: dict[tuple[str, str], str], families: dict[tuple[str, str], Cells], requests: int
) -> list[Row]:
    rows = [_row(name, families.get(key, {})) for key, name in names.items()]
    for row in rows:
        row.own = (row.mean or 0.0) * (row.count or 0) / (requests or 1)
    return [row for row in rows if row.count]


def _row(name: str, cells: Cells) -> Row:
    count = cells.get("count", 0.0)
    if count < 1 or "sum" not in cells:
        return Row(name, None, None)
    bounds = sorted(bound for bound in cells if isinstance(bound, float) and 0 < bound < inf)
    bars = [
        (low, high, cells[high] - cells.get(low, 0.0) * bool(low))
        for low, high in zip([0.0, *bounds], bounds, strict=False)
    ]

    def quantile(rank: float) -> float | None:
        """Interpolate as Prometheus does. Past the last bound there is nothing to go by."""
        for low, high, inside in bars:
            if cells[high] >= rank and inside > 0:
                return high - (high - low) * (cells[high] - rank) / inside
        return None

    quantiles = tuple(quantile(each * count) for each in QUANTILES)
    histogram = [(low or high / 2, high, inside) for low, high, inside in bars if inside > 0]
    return Row(name, int(count), cells["sum"] / count, quantiles, None, None, True, histogram)
