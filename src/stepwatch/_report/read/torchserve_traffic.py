"""Summarizes a model from TorchServe's logs, joining the frontend's times with the handler's."""

from dataclasses import replace

from ..model.parts import OUTSIDE_STEPS, QUEUE, WORKER, is_step
from ..model.traffic import Summary, choose_source
from .torchserve import FRONTEND_FILE, Channel, FrontendLog, HandlerLog, TorchServeLogs


def summarize_torchserve(logs: TorchServeLogs, name: str) -> list[Summary]:
    """Return the summaries of the model with this name, in which each request counts once."""
    frontends = {each.value: _frontend_summaries(logs.frontends[each], name) for each in Channel}
    handlers = {each.value: _handler_summaries(logs.handlers[each], name) for each in Channel}
    # Channels with equal counts are copies of each other, which is not worth a note.
    frontend_channel, frontend_notes = choose_source(frontends, note_equal_counts=False)
    handler_channel, handler_notes = choose_source(handlers, note_equal_counts=False)
    versions, handler = frontends[frontend_channel], handlers[handler_channel]

    frontend_log = logs.frontends[Channel(frontend_channel)]
    if handler and (all_versions := frontend_log.by_name.summaries(name)):
        (frontend,) = all_versions
        if len(versions) == 1:
            frontend.model = versions[0].model
        arrivals = sum(frontend_log.arrivals[version.model] for version in versions)
        _count_failures(frontend, arrivals)
        summaries = _join(frontend, handler[0])
    else:
        summaries = versions + handler
    if summaries:
        summaries[0].notes += dict.fromkeys(frontend_notes + handler_notes)
    return summaries


def _frontend_summaries(log: FrontendLog, name: str) -> list[Summary]:
    summaries = log.by_version.summaries(name)
    for summary in summaries:
        _count_failures(summary, log.arrivals[summary.model])
    return summaries


def _count_failures(frontend: Summary, arrivals: int) -> None:
    """Count the requests that arrived, but have no latency line, as errors."""
    finished = frontend.requests or 0
    frontend.slowest = []  # Without ids, a list of them would be of no use.
    frontend.requests = max(arrivals, finished)
    frontend.outcomes = None
    if arrivals:
        frontend.outcomes = {"ok": finished, "error": frontend.requests - finished}
    if arrivals > finished:
        frontend.notes.append(
            "Errors are the requests that have no latency line: they failed, or had not ended."
        )


def _handler_summaries(log: HandlerLog, name: str) -> list[Summary]:
    summaries = log.statistics.summaries(name, total_name="handler")
    for summary in summaries:
        timers = [
            row for row in summary.rows if is_step(row.part) and row.mean and not row.self_time
        ]
        for row in timers:
            row.self_time = row.share = None
        if timers:
            summary.notes.append("The handler's own timers may measure anything, so have no share.")
    return summaries


def _join(frontend: Summary, handler: Summary) -> list[Summary]:
    """Put the handler's parts inside the frontend's total, if both logs cover the same traffic."""
    assert frontend.total
    finished = frontend.total.count or 0
    if abs(finished - (handler.requests or 0)) > 0.1 * finished:
        frontend.notes.append(
            f"The handler's times in {handler.source} cover other requests, so are shown apart."
        )
        return [frontend, handler]

    rows = [row for row in frontend.rows if row.part is QUEUE]
    rows += [row for row in handler.rows if row.part is not OUTSIDE_STEPS]
    joined = replace(
        frontend,
        source=f"{FRONTEND_FILE} and {handler.source}",
        rows=[replace(row, share=None) for row in rows],
        slowest=handler.slowest,
        notes=list(dict.fromkeys(frontend.notes + handler.notes)),
    )
    if any(row.share is not None for row in handler.rows):
        joined.add_remainder_and_shares(frontend.total.mean or 0.0)
    joined.notes.append("Only the handler's log has ids, so the slowest requests lack their queue.")
    # If the worker makes the tail, the handler's log tells which part of the worker does.
    if handler.tail and handler.tail.cause and frontend.tail and frontend.tail.cause is WORKER:
        joined.tail = replace(handler.tail, noun="handler calls")
    return [joined]
