"""Turns a scrape's series into a summary for each model."""

from collections import Counter, defaultdict
from math import sqrt

from ..._asgi.paths import is_health_check
from ..findings.verdict import add_verdicts
from ..model.parts import BEFORE_STEPS, PROXY_QUEUE, QUEUE, SERVER_QUEUE, WORKER, Part, is_step
from ..model.request import Model
from ..model.traffic import (
    OUTPUT_TIMES,
    QUANTILES,
    QUEUE_IN_STEPS_NOTE,
    Outputs,
    Row,
    Summary,
    worth_showing,
)
from .scrape import (
    BATCH_SIZE,
    CAUSE_SECONDS,
    KSERVE_STEPS,
    OUTPUT_DURATIONS,
    OUTPUT_TOKENS,
    PROXY_WAIT,
    QUEUE_DURATION,
    REQUEST_DURATION,
    REQUEST_LOOP_LAG,
    SERVER_WAIT,
    STEP_DURATION,
    STEP_EXCLUDED,
    STEP_SHARED,
    TORCHSERVE_LATENCY,
    TORCHSERVE_QUEUE,
    TORCHSERVE_REQUESTS,
    Bar,
    Scrape,
    Series,
    classic_bars,
    exponential_bars,
)
from .scrape_causes import ServerSignals
from .waits import WaitTotals

_BUCKETS_PER_BAR = 8  # A chart's bars are then about as wide as those from logs.

# One model's series, by family and then by step or outcome. A family with neither has the key "".
# An outcome is followed by a space and, for requests with no named model, by their route.
_Families = defaultdict[str, dict[str, Series]]


def summarize_scrape(scrape: Scrape) -> list[Summary]:
    """Return a summary of each model that has served a request or run a step."""
    models: dict[Model, _Families] = defaultdict(lambda: defaultdict(dict))
    causes: dict[Model, dict[tuple[str, str], float]] = defaultdict(dict)
    for key, series in scrape.series.items():
        if key.family == CAUSE_SECONDS:
            causes[key.model][key.label, key.second_label] = series.sum or 0.0
        elif key.family == REQUEST_DURATION:
            if key.model[0] or not is_health_check(key.second_label):
                models[key.model][key.family][f"{key.label} {key.second_label}"] = series
        else:
            models[key.model][key.family][key.label] = series
    signals = ServerSignals(scrape)
    # Stepwatch also exports its requests under KServe's and TorchServe's names. Those are ignored.
    instrumented = {
        key.model[0] for key in scrape.series if key.family in (STEP_DURATION, REQUEST_DURATION)
    }
    summaries = []
    for model, families in models.items():
        if model[0] in instrumented:
            summaries.append(summary := _stepwatch_summary(model, families))
            _add_routes(summary, families[REQUEST_DURATION])
            _add_diagnosis(summary, families, signals, causes[model])
            summary.outputs = _outputs(families)
        elif model[0]:
            summaries += [_kserve_summary(model, families), _torchserve_summary(model, families)]
    groups = [each for each in summaries if not each.inference and each.requests]
    served = [
        each
        for each in summaries
        if each.inference and (each.requests or any(row.count for row in each.rows))
    ]
    return add_verdicts(served + worth_showing(groups, served))


def _add_routes(summary: Summary, requests: dict[str, Series]) -> None:
    by_route: defaultdict[str, list[Series]] = defaultdict(list)
    for key, series in requests.items():
        if series.count:
            by_route[key.partition(" ")[2]].append(series)
    summary.add_routes([_row(route, histograms) for route, histograms in by_route.items()])


def _outputs(families: _Families) -> Outputs:
    times = zip(OUTPUT_TIMES, OUTPUT_DURATIONS, strict=True)
    rows = [_row(name, [_only_series(families, family)]) for name, family in times]
    tokens, batches = _only_series(families, OUTPUT_TOKENS), _only_series(families, BATCH_SIZE)
    counts = (each or 0.0 for each in (tokens.sum, batches.count, batches.sum))
    return Outputs([row for row in rows if row.count], *counts)


def _add_diagnosis(
    summary: Summary,
    families: _Families,
    signals: ServerSignals,
    causes: dict[tuple[str, str], float],
) -> None:
    """Add the evidence, and put the waits before the app into the rows and the total."""
    summary.inference = bool(summary.model[0])
    total = summary.total
    if not (summary.requests and total and total.mean):
        return
    proxy, server = _only_series(families, PROXY_WAIT), _only_series(families, SERVER_WAIT)
    waits = WaitTotals(
        # Health checks are among the waits of requests with no model.
        max(summary.requests, proxy.count or 0, server.count or 0),
        *(value or 0.0 for each in (proxy, server) for value in (each.count, each.sum)),
    )
    proxy_row, server_row = _row(PROXY_QUEUE, [proxy]), _row(SERVER_QUEUE, [server])
    proxy_row.self_time, server_row.self_time = waits.means()
    waits.longest_server_wait = max((low for low, *_ in server_row.histogram), default=0.0)
    loop_lag = _only_series(families, REQUEST_LOOP_LAG).sum or 0.0
    summary.evidence = signals.evidence(total, waits, loop_lag, causes)
    summary.notes += signals.notes() + waits.notes(diagnosed=bool(causes))

    in_app, mean = total.mean, total.mean + sum(waits.means())
    has_shares = any(row.share is not None for row in summary.rows)
    for row in summary.rows:
        row.share = row.share and row.share * in_app / mean
    for row in (server_row, proxy_row):
        if row.count:
            row.share = (row.self_time or 0.0) / mean if has_shares else None
            summary.rows.insert(0, row)
    total.mean = mean
    if mean > 1.1 * in_app:
        total.quantiles, total.histogram = (None, None, None), []
        summary.notes.append(
            "The total has no percentiles: a scrape counts the waits before the app apart from it."
        )


def _stepwatch_summary(model: Model, families: _Families) -> Summary:
    by_outcome = families[REQUEST_DURATION]
    outcomes: Counter[str] = Counter()
    for key, series in by_outcome.items():
        if series.count:
            outcomes[key.partition(" ")[0]] += int(series.count)
    requests = sum(outcomes.values())
    queue = _only_series(families, QUEUE_DURATION)
    rows = _rows([*families[STEP_DURATION].items(), (QUEUE, queue)], requests)
    if not requests:
        note = "These steps ran outside requests, or in other models' requests."
        return Summary(model, "metrics", rows=rows, notes=[note])

    # In Stepwatch, TorchServe's queue counter is the time before steps plus the queue. It covers
    # only successful requests, so the queue can be subtracted only if none failed or none waited.
    successes = outcomes.get("ok", 0)
    microseconds = _only_series(families, TORCHSERVE_QUEUE).sum
    if microseconds is not None and successes and (successes == requests or not queue.sum):
        seconds = max(microseconds / 1e6 - (queue.sum or 0.0), 0.0)
        if seconds:
            mean = seconds / successes
            rows.append(Row(BEFORE_STEPS, successes, mean, self_time=seconds / requests))

    is_exact = _use_self_times(rows, families, requests)
    total = _row("total", list(by_outcome.values()))
    summary = Summary(model, "metrics", requests, outcomes, total, rows)
    if not any(row.estimated for row in (total, *rows)):  # The note on estimates says it too.
        summary.notes.append("Only logs explain the tail.")
    if (_only_series(families, STEP_EXCLUDED).sum or 0.0) > 0.01 * summary.seconds:
        summary.notes.append(QUEUE_IN_STEPS_NOTE)
    if is_exact or _scale_batched_steps(summary, _only_series(families, BATCH_SIZE)):
        summary.add_remainder_and_shares(total.mean or 0.0)
    return summary


def _use_self_times(rows: list[Row], families: _Families, requests: int) -> bool:
    """Correct the rows by the counters of shared and excluded time. Tell whether there are any."""
    by_step = {"" if row.part is QUEUE else row.part: row for row in rows}
    for family, sign in ((STEP_SHARED, 1), (STEP_EXCLUDED, -1)):
        for step, series in families[family].items():
            if step not in by_step and sign > 0:  # Its samples are under another model.
                by_step[step] = Row(step, self_time=0.0)
                rows.append(by_step[step])
            if row := by_step.get(step):
                change = sign * (series.sum or 0.0) / requests
                row.self_time = max((row.self_time or 0.0) + change, 0.0)
    return bool(families[STEP_SHARED] or families[STEP_EXCLUDED])


def _scale_batched_steps(summary: Summary, batch_sizes: Series) -> bool:
    """Count a batch's steps once for each of its requests, and tell whether shares can be given.

    A scrape of release 0.1.0 does not say which steps ran for batches, so they are taken to be
    those that ran about as often as there were batches.
    """
    batches, batched_requests = batch_sizes.count or 0.0, batch_sizes.sum or 0.0
    if not batches or batched_requests <= batches:
        return True
    # The counts can differ a little, because a scrape can come while a batch is running.
    margin = min(1 + batches / 20, (batched_requests - batches) / 2)
    rows = [
        row
        for row in summary.rows
        if is_step(row.part) and abs((row.count or 0) - batches) < margin
    ]
    if not rows:
        summary.notes.append(
            "A scrape does not tell which steps ran in batches, so it gives no shares."
        )
        return False
    mean_size = batched_requests / batches
    for row in rows:
        row.self_time = (row.self_time or 0.0) * mean_size
    summary.notes.append(
        f"The shares are estimates: {', '.join(row.name for row in rows)} ran once a batch, and "
        f"counts for each of a batch's {mean_size:.1f} requests."
    )
    return True


def _kserve_summary(model: Model, families: _Families) -> Summary:
    steps: list[tuple[Part, Series]] = [
        (step, _only_series(families, family)) for family, step in KSERVE_STEPS.items()
    ]
    requests = int(max(series.count or 0 for _, series in steps))
    rows = _rows(steps, requests)
    note = "KServe counts no errors and times only its steps, so shares are of the steps' time."
    summary = Summary(model, "KServe's metrics", requests, rows=rows, notes=[note])
    summary.compute_shares(sum(row.self_time or 0.0 for row in rows))
    return summary


def _torchserve_summary(model: Model, families: _Families) -> Summary:
    requests = _only_series(families, TORCHSERVE_REQUESTS).sum
    latency = _only_series(families, TORCHSERVE_LATENCY).sum
    queue = _only_series(families, TORCHSERVE_QUEUE).sum
    summary = Summary(model, "TorchServe's metrics", int(requests or 0))
    if requests and latency:
        mean = latency / 1e6 / requests
        summary.total = Row("total", mean=mean)
        if queue is not None:
            wait = min(queue, latency) / 1e6 / requests
            summary.rows = [
                Row(QUEUE, mean=wait, self_time=wait),
                Row(WORKER, mean=mean - wait, self_time=mean - wait),
            ]
        summary.compute_shares(mean)
        summary.notes.append(
            "TorchServe counts a failed request as taking no time, in these means."
        )
    return summary


def _only_series(families: _Families, family: str) -> Series:
    """Return the series of a family that has no step or outcome. It is empty if there is none."""
    return families[family].get("") or Series()


def _rows(parts: list[tuple[Part, Series]], requests: int) -> list[Row]:
    """Return a row for each part that ran, with all of its time as self time."""
    rows = [_row(part, [series]) for part, series in parts]
    for row in rows:
        row.self_time = (row.mean or 0.0) * (row.count or 0) / (requests or 1)
    return [row for row in rows if row.count]


def _row(part: Part, histograms: list[Series]) -> Row:
    """Return the figures of one or more histograms together."""
    count = sum(each.count or 0.0 for each in histograms)
    if count < 1 or any(each.sum is None for each in histograms):
        return Row(part)
    narrow = exponential_bars(histograms)
    if narrow:
        bars, ranked = exponential_bars(histograms, _BUCKETS_PER_BAR), _at_their_middles(narrow)
        highest_rank = sum(height for *_, height in narrow)
    else:
        bars = ranked = classic_bars(histograms)
        highest_rank = count
    return Row(
        part,
        count=int(count),
        mean=sum(each.sum or 0.0 for each in histograms) / count,
        quantiles=tuple(_value_at_rank(ranked, each * highest_rank) for each in QUANTILES),
        estimated=not narrow,
        buckets=narrow or bars,
        # The chart's axis is logarithmic, so the first bar cannot start at zero.
        histogram=[(low or high / 2, high, height) for low, high, height in bars],
    )


def _at_their_middles(bars: list[Bar]) -> list[Bar]:
    """Put each bucket's values at its middle, which is within 1.1% of every one of them."""
    return [(middle := sqrt(low * high), middle, count) for low, high, count in bars]


def _value_at_rank(bars: list[Bar], rank: float) -> float | None:
    """Interpolate within a bucket, as Prometheus does. Past the last bound, return None."""
    for low, high, count in bars:
        if rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return None
