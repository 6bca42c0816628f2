"""A model's traffic in TorchServe's logs, joining the frontend's times with the handler's."""

from dataclasses import replace

from ..model.notes import Caveat, without_repeats
from ..model.parts import OUTSIDE_STEPS, QUEUE, WORKER, is_step
from ..model.traffic import Extent, Traffic
from .choice import choose_format
from .log_traffic import LogTraffic
from .request_log import LogSection
from .torchserve import Channel, FrontendLog, TorchServeLogs


def torchserve_traffic(logs: TorchServeLogs, logged: LogTraffic, name: str) -> list[Traffic]:
    """Return the traffic of the model with this name, in which each request counts once."""
    frontend_counts = {
        channel.value: sum(
            max(log.arrivals[section.key.model], logged.requests([section]))
            for section in logged.sections(log.source, name)
        )
        for channel, log in logs.frontends.items()
    }
    handler_counts = {
        channel.value: logged.requests(logged.sections(log.source, name))
        for channel, log in logs.handlers.items()
    }
    # Channels with equal counts are copies of each other, which is not worth a note.
    frontend_channel, frontend_notes = choose_format(frontend_counts, note_equal_counts=False)
    handler_channel, handler_notes = choose_format(handler_counts, note_equal_counts=False)
    log = logs.frontends[Channel(frontend_channel)]
    versions = logged.sections(log.source, name)
    handler_sections = logged.sections(logs.handlers[Channel(handler_channel)].source, name)
    handlers = [_without_timer_shares(logged.of_section(each)) for each in handler_sections]

    if handlers and logged.requests(versions):  # The handler's log does not tell versions apart.
        found = _join(_frontend(log, logged, versions), handlers[0])
    else:
        found = [_frontend(log, logged, [version]) for version in versions] + handlers
    if found:
        found[0] = found[0].with_notes(*without_repeats(frontend_notes + handler_notes))
    return found


def _frontend(log: FrontendLog, logged: LogTraffic, versions: list[LogSection]) -> Traffic:
    """Return some versions' traffic. A request that arrived but has no latency line is an error."""
    name, version = versions[0].key.model
    traffic = logged.of_all(versions, (name, version if len(versions) == 1 else ""))
    arrivals, finished = (
        sum(log.arrivals[each.key.model] for each in versions),
        traffic.requests or 0,
    )
    errors = max(arrivals - finished, 0)
    outcomes = {"ok": finished, "error": errors} if arrivals else None
    traffic = replace(traffic, requests=finished + errors, outcomes=outcomes)
    return traffic.with_notes(Caveat.TORCHSERVE_ERRORS()) if errors else traffic


def _without_timer_shares(handler: Traffic) -> Traffic:
    timers = {
        part
        for part, times, self_time, _ in handler.parts
        if is_step(part) and times and times.mean and not self_time
    }
    if not timers:
        return handler
    parts = [
        each._replace(self_time=None, share=None) if each.part in timers else each
        for each in handler.parts
    ]
    return replace(handler, parts=parts).with_notes(Caveat.HANDLER_TIMERS())


def _join(frontend: Traffic, handler: Traffic) -> list[Traffic]:
    """Put the handler's parts inside the frontend's total, if both logs cover the same traffic."""
    finished = (frontend.total and frontend.total.count) or 0
    if abs(finished - (handler.requests or 0)) > 0.1 * finished:
        return [
            frontend.with_notes(Caveat.HANDLER_SHOWN_APART(source=handler.source.name)),
            handler,
        ]

    parts = [each for each in frontend.parts if each.part is QUEUE]
    parts += [each for each in handler.parts if each.part is not OUTSIDE_STEPS]
    joined = replace(
        frontend,
        source=replace(frontend.source, name=f"{frontend.source.name} and {handler.source.name}"),
        parts=[each._replace(share=None) for each in parts],
        slowest=handler.slowest,
        notes=without_repeats([*frontend.notes, *handler.notes]),
    )
    if any(each.share is not None for each in handler.parts):
        joined = joined.with_remainder_and_shares()
    # If the worker makes the tail, the handler's log tells which part of the worker does.
    worker_makes_tail = frontend.tail and frontend.tail.growing_part is WORKER
    if worker_makes_tail and handler.tail and handler.tail.growing_part:
        joined = replace(joined, tail=replace(handler.tail, extent=Extent.HANDLER))
    return [joined.with_notes(Caveat.SLOWEST_LACK_QUEUE())]
