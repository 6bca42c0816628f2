"""The thread that takes snapshots: one for each process, and asleep while there are no requests."""

import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from time import perf_counter

from .._core import catalog
from .._core.metrics import RecorderMetrics
from .._core.pipeline import Pipeline
from .._runtime import in_forked_child, try_start_thread
from .._runtime.ballast import Ballast
from .camera import Camera
from .classify import LoopHold, classify
from .gil import restore_switch_interval
from .libc import make_timers_precise
from .loops import IDLE_AFTER_SECONDS, forget_closed_loops
from .owners import ThreadWork, profile_of
from .pacing import MIN_INTERVAL_SECONDS, Pacer
from .pauses import pauses
from .profile import Blame, Profile, Shares
from .snapshot import SampleInterval, Work
from .stalls import StallTracker
from .thread_causes import threads_contend
from .usage import count_busy_slots

_REMEMBERED_HOLDS = 1000


class LoopHistory:
    """What has lately held up each loop, to explain the wait of a request that is not yet read."""

    def __init__(self) -> None:
        self._by_thread: dict[int, deque[tuple[float, Shares]]] = {}  # Each with its start.

    def add(self, thread: int, interval: SampleInterval, shares: Shares) -> None:
        if (history := self._by_thread.get(thread)) is None:
            history = self._by_thread[thread] = deque(maxlen=_REMEMBERED_HOLDS)
        if not history or history[-1][1] != shares:
            history.append((interval.end - interval.seconds, shares))

    def shares(self, thread: int, since: float) -> Shares:
        """Return what held up a loop between then and now, weighted by seconds."""
        weights: defaultdict[Blame, float] = defaultdict(float)
        until = perf_counter()  # The latest snapshot also stands for the time since.
        with suppress(RuntimeError):  # One was added meanwhile. What is read so far will do.
            for start, shares in reversed(self._by_thread.get(thread, ())):
                if until <= since:
                    break
                for blame, share in shares:
                    weights[blame] += (until - max(start, since)) * share
                until = start
        return list(weights.items())


class Sampler:
    """Samples the requests of every pipeline that has diagnosis on.

    Attributes:
        pipelines: Those pipelines.
        new_requests: Add one as a request starts. Call `wake` too, unless `is_awake`.
        interval: The mean seconds between two samples of one request.
        sampled_until: When the latest snapshot was taken, by `perf_counter`.
        native_cpu_rate: That of the latest snapshot.
        after_replies: What requests have needed after their replies. The next record takes it.
    """

    def __init__(self) -> None:
        self.thread_work = ThreadWork()
        self._reset()
        in_forked_child(self._reset)

    def _reset(self) -> None:
        restore_switch_interval()
        pauses.stop()
        self.pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        self.new_requests = 0
        self.is_awake = False
        self.interval = MIN_INTERVAL_SECONDS
        self.sampled_until = self.native_cpu_rate = 0.0
        self.after_replies: Profile | None = None
        self.loop_history = LoopHistory()
        self.stalls = StallTracker()
        self._wake = threading.Event()
        self._thread_started = threading.Lock()  # Taken by whoever starts it, and then kept.

    def wake(self) -> None:
        self.is_awake = True
        self._wake.set()
        is_first = self._thread_started.acquire(blocking=False)
        if is_first and not try_start_thread("sampler", self._run):
            self.is_awake = False  # The next request tries again.
            self._thread_started.release()

    def _run(self) -> None:
        make_timers_precise()
        ballast, camera = Ballast(), Camera(self.thread_work, self.pipelines)
        while True:
            ballast.refill()
            self._wake.wait()
            ballast.drop()
            self._wake.clear()
            camera.restart()
            self._sample_until_idle(camera, Pacer(ballast))
            pauses.stop()
            self.stalls.end_all()
            self.loop_history = LoopHistory()
            self.is_awake = False
            if self.new_requests and self.pipelines:  # One came while `is_awake` was still set.
                self.wake()

    def _sample_until_idle(self, camera: Camera, pacer: Pacer) -> None:
        """Go on for a while after the last request, to see what holds up the next one."""
        last_request_at = perf_counter()
        while self.pipelines and perf_counter() < last_request_at + IDLE_AFTER_SECONDS:
            interval = pacer.sleep()
            new_requests, self.new_requests = self.new_requests, 0
            has_requests = False
            try:
                has_requests = self._sample(camera, pacer, interval)
            except Exception as error:
                for pipeline in list(self.pipelines):
                    pipeline.internal_error(error)
            if has_requests or new_requests:
                last_request_at = interval.end
            pacer.keep_to_budget(interval, new_requests)
            if self.stalls.listeners:  # A test is watching, and needs precision more than speed.
                pacer.seconds = MIN_INTERVAL_SECONDS

    def _sample(self, camera: Camera, pacer: Pacer, interval: SampleInterval) -> bool:
        """Take a snapshot and record what it shows. Tell whether any request is in flight."""
        snapshot = camera.take(interval)
        found = holds, charges, *_ = classify(snapshot)
        if found.uses_after_replies:
            profile = self.after_replies = self.after_replies or Profile()
            profile.add_uses(found.uses_after_replies, interval.seconds)
        recorders = {pipeline.metrics for pipeline in list(self.pipelines)}
        count_busy_slots(recorders, found, interval.seconds)
        for request, charge in charges.items():
            profile_of(request).charge(charge, interval.end)
        self.sampled_until, self.native_cpu_rate = interval.end, snapshot.native_cpu_rate
        for thread, hold in holds.items():
            self.loop_history.add(thread, interval, hold.waiting)
            _count_hold(recorders, hold, snapshot.threads[thread].work, interval.seconds)
        self.stalls.add(snapshot, holds)
        if threads_contend(snapshot):
            pacer.note_contention()
        self.interval += (pacer.seconds * snapshot.groups - self.interval) / 4
        forget_closed_loops()
        return bool(snapshot.requests) or snapshot.groups > 1


def _count_hold(
    recorders: set[RecorderMetrics], hold: LoopHold, work: Work, seconds: float
) -> None:
    """Add to the metric of the holder's own recorder, or of all if the holder has none."""
    if hold.holder:
        owners = {request.pipeline.metrics for request in work.requests}
        labels = hold.holder.route or "", hold.holder.step or ""
        for metrics in recorders & owners or recorders:
            metrics.add(catalog.EVENT_LOOP_HELD, labels, seconds * hold.held_share)


sampler = Sampler()
