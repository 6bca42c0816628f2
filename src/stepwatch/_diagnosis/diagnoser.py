"""The observer behind `diagnose=True` and `request_start_header=`."""

import asyncio
import time
from contextvars import Context
from threading import get_ident
from time import perf_counter
from typing import Any

from .._capture.carrier import GRPC_METHOD, Carrier
from .._capture.request import Request
from .._core.pipeline import Pipeline
from .._core.records import CauseRecord
from .._runtime import every_second
from . import arrival
from .garbage import LONG_PAUSE_SECONDS, collections
from .internals import can_read_frames, socket_descriptor
from .loops import LoopMonitor, monitors
from .owners import profile_of, runs_async_code
from .pauses import pauses
from .profile import Blame, Charge, Profile, Use, cause_records
from .sampler import sampler
from .signals import signals
from .usage import Usage

# The share of the time that asking the kernel about connections may take: while the loop is on
# time, and while it is held, when the waits matter and the loop has no time to lose anyway.
_QUERY_BUDGET, _QUERY_BUDGET_WHILE_HELD = 0.002, 0.05
_QUERY_BURST_SECONDS = 5.0
_NOT_OVER_HTTP = "", GRPC_METHOD  # Requests with these methods never have a wait to measure.
_MAX_WATCHED_BETWEEN_SNAPSHOTS = 20  # With more requests than this, samples soon tell enough.
_HELD_SECONDS = 0.008  # A wait with this much of a hold in it shows that the loop is being held.


class Diagnoser:
    """Measures each request's waits before the app and, with `sampling`, has it sampled.

    It is an observer, and also a service, so that it joins the sampler in each process that serves.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._next_query_at = 0.0
        self._latest_server_wait: float | None = None
        self.sampling = self._can_read_frames = False
        self.unsampled_requests = 0
        self._usage = Usage(pipeline.metrics)
        self._examples: dict[str, tuple[float, Profile]] = {}
        # A step, a batch or a request can start on any thread, which then works for it.
        self.step_started = self.step_resumed = self.batch_started = sampler.thread_work.enter
        self.step_paused = sampler.thread_work.pause

    def set_sampling(self, sampling: bool) -> None:
        self.sampling = sampling
        if self._pipeline.serving:
            self.start()

    def start(self) -> None:
        self._can_read_frames = can_read_frames()
        if self.sampling and self._can_read_frames:
            sampler.pipelines.add(self._pipeline)
            self._measure_usage()
            every_second(self._measure_usage)
        else:
            self.close()

    def close(self) -> None:
        sampler.pipelines.discard(self._pipeline)

    def _measure_usage(self) -> None:
        if self._pipeline in sampler.pipelines:
            self._pipeline.guard(self._usage.measure, sampler.native_cpu_rate)

    def request_started(self, request: Request) -> None:
        now, monitor = perf_counter(), monitors.get(get_ident())
        if monitor is None or now > monitor.on_time_until or not monitor.is_running():
            monitor = signals.monitor()
        if self.sampling:
            if not self._can_read_frames or (monitor is None and runs_async_code()):  # As on trio.
                profile_of(request).can_be_sampled = False
                self.unsampled_requests += 1
            else:
                if monitor is None:
                    sampler.thread_work.enter(request)
                sampler.new_requests += 1
                if not sampler.is_awake:
                    sampler.wake()
        if (carrier := request.carrier) and (now > self._next_query_at or carrier.request_start):
            self._measure_waits(profile_of(request), carrier, monitor, now)

    def _measure_waits(
        self, profile: Profile, carrier: Carrier, monitor: LoopMonitor | None, now: float
    ) -> None:
        if now > self._next_query_at:
            cpu_before = time.thread_time()
            receive, *addresses = carrier.connection()
            descriptor = socket_descriptor(receive)
            profile.server_queue = seconds = arrival.server_wait(descriptor, *addresses)
            if descriptor is not None and not self._usage.lacks_nodelay:
                self._usage.lacks_nodelay = arrival.lacks_nodelay(descriptor)
            is_quiet = sampler.new_requests <= _MAX_WATCHED_BETWEEN_SNAPSHOTS
            if monitor and self.sampling and profile.can_be_sampled and is_quiet:
                # The loop runs this callback before it next runs the request, if it ever does.
                asyncio.get_running_loop().call_soon(profile.note_suspension, context=Context())
                profile.cpu_at_start = time.thread_time()
            held = monitor.held_seconds(now - seconds) if monitor and seconds else 0.0
            if seconds:
                profile.waits += _server_queue_causes(now, seconds, held)
            budget = _QUERY_BUDGET_WHILE_HELD if held > _HELD_SECONDS else _QUERY_BUDGET
            cost = (time.thread_time() - cpu_before) / budget
            self._next_query_at = max(self._next_query_at, now - _QUERY_BURST_SECONDS) + cost
        if carrier.request_start:
            if (seconds := arrival.proxy_wait(carrier.request_start, time.time())) is None:
                return self._pipeline.faults.count("bad_request_start")
            profile.proxy_queue = seconds = max(seconds - (profile.server_queue or 0.0), 0.0)
            if seconds:
                profile.waits.insert(0, CauseRecord(cause="proxy_queue", seconds=seconds))

    def request_finishing(self, request: Request, record: Any) -> None:
        profile: Profile | None = request.profile
        if profile is not None:
            record.proxy_queue, record.server_queue = profile.proxy_queue, profile.server_queue
        if record.server_queue is not None:
            self._latest_server_wait = record.server_queue
        elif self._latest_server_wait is not None and request.method not in _NOT_OVER_HTTP:
            record._server_queue_estimate = self._latest_server_wait
        if not self.sampling:
            return
        self._usage.requests += 1
        duration, now = record.duration, perf_counter()
        measured: list[CauseRecord] = []  # What stopped the sampler too, so that it has no samples.
        if now > pauses.check_after or pauses.last_ended_at > now - duration:
            pauses.check(now)
            if paused := min(pauses.seconds_since(now - duration), duration):
                measured = [CauseRecord(cause="cpu_wait", seconds=paused, activity="paused")]
        if collections.last_long_pause[1] > sampler.sampled_until and not measured:
            measured = _unsampled_collection(profile, now - duration)
        if profile is None and duration < 3 * sampler.interval and not measured:
            record.causes = ()
            return
        profile = profile or Profile()
        rest = duration - sum(each.seconds for each in measured)
        causes = self._estimate(profile, record, rest, is_exceptional=bool(measured))
        if measured:
            causes = sorted([*measured, *causes], key=lambda each: -each.seconds)
        record.causes = (*profile.waits, *causes)

    def _estimate(
        self, profile: Profile, record: Any, seconds: float, *, is_exceptional: bool
    ) -> list[CauseRecord]:
        """Return causes that add up to `seconds`, and give the record its weight and its needs."""
        is_short = seconds < 3 * sampler.interval and not is_exceptional
        never_suspended = profile.cpu_at_start is not None
        if never_suspended:
            profile = self._profile_on_the_loop(profile, record.route, seconds)
        causes, sampled = profile.finish(seconds)
        if not profile.can_be_sampled or not (causes or is_short):
            record.sample_weight = 1.0
            return [CauseRecord(cause="unknown", seconds=seconds)]
        if sampled:
            # Most short requests are never sampled, so one that is stands for the others.
            stands_for_others = is_short and seconds and not never_suspended
            record.sample_weight = sampled / seconds if stands_for_others else 1.0
            record.loop_held = min(profile.loop_held / sampled, 1.0) * seconds
            record.needs, record.server = profile.needs(seconds / sampled), self._usage.latest
            if left := sampler.after_replies:
                sampler.after_replies = None
                record.needs += left.needs(1 / record.sample_weight)
        return causes

    def _profile_on_the_loop(self, profile: Profile, route: str, seconds: float) -> Profile:
        """Describe a request that is known to have run its own code on the loop, start to end.

        Only which code that was is an estimate. If no snapshot saw it, the route's latest such
        request of a similar length stands in.
        """
        if profile.loop_held:
            self._examples[route] = seconds, profile
            return profile
        example_seconds, example = self._examples.get(route, (0.0, profile))
        if example_seconds / 3 < seconds < example_seconds * 3:
            return example
        cpu_seconds = time.thread_time() - (profile.cpu_at_start or 0.0)
        running = min(cpu_seconds / seconds, 1.0) if seconds else 1.0
        shares = [(Blame("running", route=route), running), (Blame("unknown"), 1 - running)]
        uses = [(Use("event_loop"), 1.0), (Use("cpu"), running)]
        profile.charge(Charge(None, seconds, shares, is_on_loop=True, uses=uses), 0.0)
        return profile


def _unsampled_collection(profile: Profile | None, since: float) -> list[CauseRecord]:
    """Describe a long collection that just ended. Its victims finish before the sampler runs."""
    started_at, ended_at, generation = collections.last_long_pause
    seconds = ended_at - max(started_at, sampler.sampled_until, since)
    # Only a moment is left if a snapshot was taken as the collection ended, and has counted it.
    if seconds < LONG_PAUSE_SECONDS / 2 or (profile and not profile.can_be_sampled):
        return []
    return [CauseRecord(cause="gc", seconds=seconds, generation=generation)]


def _server_queue_causes(now: float, seconds: float, held: float) -> list[CauseRecord]:
    """Divide a wait at this host among whatever kept the loop from reading the request."""
    entries = [
        (Blame("server_queue") if blame.cause == "awaiting" else _as_root(blame), weight)
        for blame, weight in sampler.loop_history.shares(get_ident(), now - seconds)
        if weight > 0
    ] or [  # The sampler was asleep, so only the loop's lag can tell.
        (Blame("server_queue", root="event_loop"), held),
        (Blame("server_queue"), max(seconds - held, 0.0)),
    ]
    pauses.check(now)
    paused = min(pauses.seconds_since(now - seconds), seconds)
    pause = CauseRecord(cause="server_queue", seconds=paused, root="cpu_wait", activity="paused")
    rest = cause_records([((None, blame), weight) for blame, weight in entries], seconds - paused)
    return [each for each in (*rest, pause) if each.seconds]


def _as_root(blame: Blame) -> Blame:
    return blame._replace(cause="server_queue", root=blame.cause)
