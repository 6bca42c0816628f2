"""The Grafana dashboard. Its queries read raw metrics, so it works without the recording rules.

`queries.shipped` rewrites them before they are printed.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

_Json = dict[str, Any]

_DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
_HOST = 'hostname=~"$host"'
_SELECTED = f'model_name=~"$model", model_version=~"$version", {_HOST}'
_ROUTE = 'route=~"$route"'
# Steps and waits have no route, so their shares cannot use it.
_ON_ROUTE = f"{_SELECTED}, {_ROUTE}"
_MODEL = "model_name, model_version"
_STEP = f"{_MODEL}, step"
_MODEL_LEGEND = "{{model_name}}:{{model_version}}"
_STEP_LEGEND = _MODEL_LEGEND + " {{step}}"
_REQUESTS = "stepwatch_request_duration_seconds"
_STEPS = "stepwatch_step_duration_seconds"
_QUEUE = "stepwatch_queue_duration_seconds"
_PERCENTILES = (50, 95, 99)
_GRID_WIDTH, _PANEL_HEIGHT = 24, 8


def dashboard_model() -> _Json:
    """Return the dashboard's JSON model."""
    return {
        "uid": "stepwatch",
        "title": "Stepwatch",
        "tags": ["stepwatch"],
        "schemaVersion": 39,
        "graphTooltip": 1,  # One crosshair for all panels.
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": _variables()},
        "panels": [{"id": number, **panel} for number, panel in enumerate(_lay_out(_rows()), 1)],
    }


def _variables() -> list[_Json]:
    return [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        _variable("model", "model_name", 'model_name!=""'),
        _variable("version", "model_version", 'model_name=~"$model"'),
        _variable("host", "hostname", 'model_name=~"$model", model_version=~"$version"'),
        # The route of a `request()` block is empty.
        {**_variable("route", "route", _SELECTED), "allValue": ".*"},
    ]


def _variable(name: str, label: str, matchers: str) -> _Json:
    return {
        "name": name,
        "label": name.capitalize(),
        "type": "query",
        "datasource": _DATASOURCE,
        "query": f"label_values({_REQUESTS}_count{{{matchers}}}, {label})",
        "refresh": 2,  # Query the values again when the time range changes.
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".+",  # Not ".*", which would take in health checks: they have no model.
        "current": {"text": "All", "value": "$__all"},
    }


def _rows() -> dict[str, list[_Json]]:
    """Return the panels, by the title of their row."""
    requests, seconds = _rate(f"{_REQUESTS}_count", where=_ON_ROUTE), _rate(f"{_REQUESTS}_sum")
    errors = _rate(f"{_REQUESTS}_count", where=f'{_ON_ROUTE}, outcome="error"')
    outcomes = _rate(f"{_REQUESTS}_count", f"{_MODEL}, outcome", where=_ON_ROUTE)
    step_seconds = _self_time(_STEP, f'{_SELECTED}, step!=""')
    queue = _rate(f"{_QUEUE}_sum")
    covered = f"({_self_time(_MODEL, _SELECTED)}) + ({queue} or 0 * {seconds})"
    outside = f"clamp_min(1 - ({covered}) / {seconds}, 0)"
    ts_requests = _rate("ts_inference_requests_total")
    return {
        "Where the time goes": [
            _panel(
                "Each step's share of request time",
                "percentunit",
                {
                    _STEP_LEGEND: f"{step_seconds} / on ({_MODEL}) group_left {seconds}",
                    f"{_MODEL_LEGEND} (outside steps)": outside,
                },
                "No moment counts twice: a step's share leaves out the steps inside it, and a "
                "batch's step counts for each of its requests. The rest is the queue. Steps have "
                "no route, so this covers all routes.",
            ),
            _percentiles("Request duration", _REQUESTS, _ON_ROUTE),
        ],
        "Why it is slow": _diagnosis_panels(seconds),
        "How full it is": _utilization_panels(),
        "Event loop, threads and collector": _process_panels(),
        "Steps": [
            _panel(f"Step duration, p{p}", "s", {_STEP_LEGEND: _percentile(p, _STEPS, _STEP)})
            for p in _PERCENTILES
        ],
        "Traffic and errors": [
            _panel(
                "Requests by outcome",
                "reqps",
                {_MODEL_LEGEND + " {{outcome}}": outcomes},
            ),
            _panel(
                "Error ratio",
                "percentunit",
                # A model that has never failed has no series of errors.
                {_MODEL_LEGEND: f"({errors} or 0 * {requests}) / {requests}"},
                "5xx replies and exceptions. 4xx replies and cancelled requests are not errors.",
            ),
            _panel(
                "Steps that raised",
                "ops",
                {
                    _STEP_LEGEND + " {{error_type}}": _rate(
                        "stepwatch_step_errors_total", f"{_STEP}, error_type"
                    )
                },
            ),
        ],
        "Queues": [
            _percentiles("Queue time", _QUEUE),
            _panel(
                "Queue's share of request time",
                "percentunit",
                {_MODEL_LEGEND: f"{_rate(f'{_QUEUE}_sum')} / {seconds}"},
                "Only the waits that the app declares, with queued() or enqueue(). Other waits for "
                "a lock or a pool are among the causes, as contention.",
            ),
            _panel(
                "Requests now",
                "short",
                {
                    "in flight": f"sum(stepwatch_requests_in_flight{{{_HOST}}})",
                    "waiting": f"sum(stepwatch_requests_waiting{{{_HOST}}})",
                },
                "For all models on the chosen hosts.",
            ),
            _panel(
                "Mean batch size",
                "short",
                {
                    _MODEL_LEGEND: f"{_rate('stepwatch_batch_size_sum')} / "
                    + _rate("stepwatch_batch_size_count")
                },
            ),
        ],
        "Streams": [
            _percentiles("Time to first chunk", "stepwatch_time_to_first_chunk_seconds"),
            _percentiles("Time to first token", "stepwatch_time_to_first_token_seconds"),
            _percentiles("Time per output token", "stepwatch_time_per_output_token_seconds"),
            _panel(
                "Output tokens a second",
                "short",
                {_MODEL_LEGEND: _rate("stepwatch_output_tokens_total")},
            ),
        ],
        "TorchServe's counters": [
            _panel("Inference requests", "reqps", {_MODEL_LEGEND: ts_requests}),
            *(
                _panel(
                    f"Mean {kind} latency",
                    "µs",
                    {_MODEL_LEGEND: f"{_rate(f'ts_{kind}_latency_microseconds')} / {ts_requests}"},
                    "Failed requests are counted but add no time, so they lower this mean.",
                )
                for kind in ("inference", "queue")
            ),
        ],
        "Stepwatch": [
            _panel(
                "Dropped, folded or failed",
                "ops",
                {"{{reason}}": _rate("stepwatch_dropped_total", "reason", where="")},
                "For all models and hosts. Above zero, the other panels may lack something.",
            ),
        ],
    }


def _diagnosis_panels(request_seconds: str) -> list[_Json]:
    causes = "stepwatch_cause_seconds_total"
    # An app with no step has no model, so the first panel also shows requests that have none.
    any_model = f'model_name=~"$model|", model_version=~"$version|", {_HOST}'
    by_cause = _rate(causes, f"{_MODEL}, cause", where=any_model)
    all_causes = _rate(causes, where=any_model)
    waits = {
        f"{_MODEL_LEGEND} {place}": f"{_rate(f'stepwatch_{place}_queue_seconds_sum')} / "
        + _rate(f"stepwatch_{place}_queue_seconds_count")
        for place in ("server", "proxy")
    }
    held = _rate(
        "stepwatch_event_loop_held_seconds_total", "route, step", where=f"{_HOST}, {_ROUTE}"
    )
    lag = _rate("stepwatch_request_loop_lag_seconds_total")
    return [
        _panel(
            "Each cause's share of request time",
            "percentunit",
            {_MODEL_LEGEND + " {{cause}}": f"{by_cause} / on ({_MODEL}) group_left {all_causes}"},
            "Estimated from samples; needs diagnose=True. contention is a wait for a lock, a "
            "semaphore or a connection pool, and awaiting is one for I/O or a timer. While the "
            "loop is held, server_queue is a wait for it too. Lines with no model are all other "
            "requests.",
        ),
        _panel(
            "Mean wait before the app",
            "s",
            waits,
            "Request duration leaves these out. They need diagnose=True and request_start_header=.",
        ),
        _panel(
            "Request time with the loop held",
            "percentunit",
            {_MODEL_LEGEND: f"{lag} / {request_seconds}"},
            "While this is high, steps that await are inflated.",
        ),
        _panel(
            "What holds the loop",
            "percentunit",
            {"{{route}} {{step}}": held},
            "100% is one worker's loop. No route is code outside any request. Estimated from "
            "samples; needs diagnose=True.",
        ),
    ]


def _utilization_panels() -> list[_Json]:
    slots = f"stepwatch_resource_slots{{{_HOST}}}"
    busy = partial(_rate, "stepwatch_resource_busy_seconds_total", where=_HOST)
    # As in the rules, slots are averaged over the window, since they come and go with workers.
    resource, on_host = "resource, pool", "hostname, resource, pool"
    all_slots = f"avg_over_time(sum by ({resource}) ({slots})[$__rate_interval:$__interval])"
    host_slots = f"sum by ({on_host}) (avg_over_time({slots}[$__rate_interval]))"
    fullest = f"max by (hostname) ({busy(on_host)} / {host_slots})"
    return [
        _panel(
            "Utilisation by resource",
            "percentunit",
            {"{{resource}} {{pool}}": f"clamp_max({busy(resource)} / {all_slots}, 1)"},
            "For all models on the chosen hosts. The highest line limits the traffic that they can "
            "take. A lock, semaphore or connection pool shows once a request has waited for it. "
            "Estimated from samples; needs diagnose=True.",
        ),
        _panel(
            "Each host's fullest resource",
            "percentunit",
            {"{{hostname}}": f"clamp_max({fullest}, 1)"},
            "The lines add up to the number of replicas that the load would fill.",
        ),
    ]


def _process_panels() -> list[_Json]:
    lag, pauses = "stepwatch_event_loop_lag_seconds", "stepwatch_gc_pause_seconds_sum"
    lag_sum, lag_count = (_rate(f"{lag}_{n}", "hostname", where=_HOST) for n in ("sum", "count"))
    lag_buckets = _rate(f"{lag}_bucket", "hostname, le", where=_HOST)
    return [
        _panel(
            "Event loop lag",
            "s",
            {
                "{{hostname}} mean": f"{lag_sum} / {lag_count}",
                "{{hostname}} p99": f"histogram_quantile(0.99, {lag_buckets})",
            },
            "How late a timer runs. Under traffic it is set every 10 ms.",
        ),
        _panel(
            "Thread pools",
            "short",
            {
                "{{pool}} " + state: f"sum by (pool) (stepwatch_thread_pool_{state}{{{_HOST}}})"
                for state in ("busy", "waiting")
            },
            "Busy threads, and calls that wait for one, on the chosen hosts.",
        ),
        _panel(
            "Time paused by the garbage collector",
            "percentunit",
            {"generation {{generation}}": _rate(pauses, "generation", where=_HOST)},
            "100% is one worker's time.",
        ),
    ]


def _rate(metric: str, by: str = _MODEL, *, where: str = _SELECTED) -> str:
    return f"sum by ({by}) (rate({metric}{{{where}}}[$__rate_interval]))"


def _self_time(by: str, where: str) -> str:
    """Return the steps' self time: their samples, plus what is shared, less what is excluded."""
    samples, shared, excluded = (
        _rate(f"stepwatch_step_{name}", by, where=where)
        for name in ("duration_seconds_sum", "shared_seconds_total", "excluded_seconds_total")
    )
    # A series that is missing on one side would drop the other side's too.
    whole = f"({samples} + {shared} or {samples} or {shared})"
    return f"clamp_min({whole} - {excluded} or {whole}, 0)"


def _percentile(percent: int, histogram: str, by: str = _MODEL, where: str = _SELECTED) -> str:
    buckets = _rate(f"{histogram}_bucket", f"{by}, le", where=where)
    return f"histogram_quantile({percent / 100}, {buckets})"


def _percentiles(title: str, histogram: str, where: str = _SELECTED) -> _Json:
    queries = {
        f"{_MODEL_LEGEND} p{p}": _percentile(p, histogram, where=where) for p in _PERCENTILES
    }
    return _panel(title, "s", queries, "Estimated from buckets.")


def _panel(title: str, unit: str, queries: dict[str, str], description: str = "") -> _Json:
    """Return a graph of `queries`, which are keyed by their legends."""
    return {
        "type": "timeseries",
        "title": title,
        "description": description,
        "datasource": _DATASOURCE,
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "options": {
            "legend": {
                "showLegend": True,
                "displayMode": "list",
                "placement": "bottom",
                "calcs": [],
            },
            "tooltip": {"mode": "multi", "sort": "desc"},
        },
        "targets": [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
            for index, (legend, query) in enumerate(queries.items())
        ],
    }


def _lay_out(rows: dict[str, list[_Json]]) -> Iterator[_Json]:
    """Yield each row's heading and then its panels, with their positions on the grid."""
    for index, (title, panels) in enumerate(rows.items()):
        top, width = index * (_PANEL_HEIGHT + 1), _GRID_WIDTH // len(panels)
        heading = {"x": 0, "y": top, "w": _GRID_WIDTH, "h": 1}
        yield {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": heading}
        for column, panel in enumerate(panels):
            place = {"x": column * width, "y": top + 1, "w": width, "h": _PANEL_HEIGHT}
            yield {**panel, "gridPos": place}
