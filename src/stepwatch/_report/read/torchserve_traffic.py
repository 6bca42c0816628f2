"""A model's traffic in TorchServe's logs, joining the frontend's times with the handler's."""

from dataclasses import replace

from ..model.notes import Caveat, without_repeats
from ..model.parts import OUTSIDE_STEPS, QUEUE, WORKER, is_step
from ..model.times import BucketedTimes
from ..model.traffic import Extent, Traffic
from .choice import NEARLY_AS_MANY, choose_format
from .log_traffic import LogTraffic
from .request_log import LogSection
from .torchserve import Channel, FrontendLog, TorchServeLogs


def torchserve_traffic(logs: TorchServeLogs, logged: LogTraffic, name: str) -> list[Traffic]:
    """Return the traffic of the model with this name, in which each request counts once."""
    frontends = {channel.value: log for channel, log in logs.frontends.items()}
    frontends["the job lines"] = logs.jobs
    queue_times = _queue_times(logs, logged, name)
    frontend_counts = {
        format_name: sum(
            max(log.arrivals[section.key.model], logged.requests([section]))
            for section in logged.sections(log.source, name)
        )
        for format_name, log in frontends.items()
    }
    frontend_counts["the QueueTime lines"] = logged.requests(queue_times)
    handler_counts = {
        channel.value: logged.requests(logged.sections(log.source, name))
        for channel, log in logs.handlers.items()
    }
    # Formats with equal counts are copies of each other, which is not worth a note.
    frontend_format, frontend_notes = choose_format(frontend_counts, note_equal_counts=False)
    handler_channel, handler_notes = choose_format(handler_counts, note_equal_counts=False)
    handler_sections = logged.sections(logs.handlers[Channel(handler_channel)].source, name)
    handlers = [_without_timer_shares(logged.of_section(each)) for each in handler_sections]

    if log := frontends.get(frontend_format):
        versions = logged.sections(log.source, name)
        if handlers and logged.requests(versions):  # The handler's log has no versions.
            found = _join(_frontend(log, logged, versions), handlers[0])
        else:
            found = [_frontend(log, logged, [version]) for version in versions] + handlers
    else:
        found = _join_queue(logged.of_all(queue_times, (name, "")), handlers)
    found = [
        each.with_notes(Caveat.ONLY_HANDLER()) if each.source.extent is Extent.HANDLER else each
        for each in found
    ]
    if found:
        found[0] = found[0].with_notes(*without_repeats(frontend_notes + handler_notes))
    return found


def _queue_times(logs: TorchServeLogs, logged: LogTraffic, name: str) -> list[LogSection]:
    """Return a model's `QueueTime` lines, from the channel that has most of them.

    Those in ts_metrics.log name no model. They belong to the only model that TorchServe's other
    lines name. If those name several, they go by no name, unless another format has the queues.
    """
    with_queues = [log.source for log in (*logs.frontends.values(), logs.jobs)]
    with_queues.append(logs.queue_times[Channel.CONSOLE])
    sources = with_queues + [log.source for log in logs.handlers.values()]
    by_channel = [logged.sections(source, name) for source in logs.queue_times.values() if name]
    unnamed = logged.sections(logs.queue_times[Channel.METRICS_FILES], "")
    if logged.requests(unnamed) * NEARLY_AS_MANY > max(map(logged.requests_in, with_queues)):
        names = [
            each
            for each in logged.model_names()
            if each and any(logged.sections(source, each) for source in sources)
        ]
        if name == (names[0] if len(names) == 1 else ""):
            by_channel.append(unnamed)
    return max(by_channel, key=logged.requests, default=[])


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


def _join_queue(queue: Traffic, handlers: list[Traffic]) -> list[Traffic]:
    """Add the queue to the handler's times. No line links the two, so only their means add up."""
    only_queue = Traffic(queue.source, queue.model, queue.requests, parts=queue.parts)
    if not (handlers and _cover_the_same(queue, handlers[0])):
        parts = [each._replace(self_time=None, share=None) for each in queue.parts]
        return [replace(only_queue, parts=parts).with_notes(Caveat.ONLY_QUEUE()), *handlers]
    total = BucketedTimes(queue.requests, queue.mean + handlers[0].mean)
    frontend = replace(only_queue, total=total, in_app=total, notes=[Caveat.TOTAL_OF_MEANS()])
    notes = [each for each in handlers[0].notes if each.caveat is not Caveat.TOO_FEW_FOR_TAIL]
    return _join(frontend, replace(handlers[0], notes=notes))


def _cover_the_same(frontend: Traffic, handler: Traffic) -> bool:
    finished = (frontend.total and frontend.total.count) or 0
    return abs(finished - (handler.requests or 0)) <= 0.1 * finished


def _join(frontend: Traffic, handler: Traffic) -> list[Traffic]:
    """Put the handler's parts inside the frontend's total, if both logs cover the same traffic."""
    if not _cover_the_same(frontend, handler):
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
