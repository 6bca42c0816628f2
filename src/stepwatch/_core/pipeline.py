"""Carries records to a recorder's exporters, starts and closes them, and contains their faults."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._runtime import ExitStage, at_exit, watch_child_exit, watch_forks
from .._store import mark_process_as_serving
from . import ids
from .clock import guarded_clock
from .exporters import BuiltInExporter, Exporter, attachments_of
from .metrics import RecorderMetrics
from .observers import Hooks, Observers
from .warnings import flush_warnings, warn


class Service(Protocol):
    """Something that runs from start-up to shutdown, such as the metrics listener."""

    def start(self) -> None: ...

    def close(self) -> None: ...


class Pipeline:
    """All that a request needs from its recorder.

    Attributes:
        on_request, on_step, on_batch: The exporters' methods of those names, for `call_each`.
        attachments: How the built-in exporters are set up.
        started: Whether the store and the exporters are open in this process.
        serving: Whether the services run in this process too.
    """

    def __init__(self, metrics: RecorderMetrics, exporters: Sequence[Exporter]) -> None:
        self.metrics = metrics
        self.store, self.labeler, self.faults = metrics.store, metrics.labeler, metrics.faults
        self.clock: Callable[[], float] = time.perf_counter
        self.new_id: Callable[[], str] = ids.new_uuid
        self.observers = Observers(())
        self.set_exporters(exporters)
        self._services: list[Service] = []
        self.has_listener = False
        self._standalone_pid: int | None = os.getpid()
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        self.started = self.serving = self._start_failed = self._closed = False
        self.open_requests: set[Any] = set()
        self._running_apps = 0
        # It guards the flags above. It is never held to start or close, which run the user's code.
        self._state_lock = threading.RLock()

    def set_exporters(self, exporters: Sequence[Exporter]) -> None:
        def hooks(method: str) -> Hooks:
            return tuple(getattr(each, method) for each in exporters if hasattr(each, method))

        self.exporters = tuple(exporters)
        self.attachments = attachments_of(exporters)
        self.on_request = hooks("on_request")
        self.on_step = hooks("on_step")
        self.on_batch = hooks("on_batch")

    def set_sources(
        self, clock: Callable[[], float] | None, new_id: Callable[[], object] | None
    ) -> None:
        """Use the app's own clock or source of ids, such that their faults never reach the app."""
        if clock is not None:
            self.clock = guarded_clock(clock, self.faults)
        if new_id is not None:
            self.new_id = ids.guarded_source(new_id, self.faults)

    def add_observer(self, observer: object) -> None:
        self.observers = Observers((*self.observers.all, observer))

    def add_service(self, service: Service) -> None:
        self._services.append(service)
        if self.serving:
            service.start()

    def call_each(self, hooks: Hooks, argument: object) -> None:
        """Call the exporters' or the observers' methods. One that raises does not stop the rest."""
        for hook in hooks:
            try:
                hook(argument)
            except Exception as error:
                self.report_failure(hook, error)

    def guard(self, hook: Callable[..., object], *arguments: object) -> None:
        """Call one method of an exporter or an observer."""
        try:
            hook(*arguments)
        except Exception as error:
            self.report_failure(hook, error)

    def report_failure(self, hook: object, error: Exception) -> None:
        name = getattr(hook, "__qualname__", "An exporter")
        self.faults.report("exporter_error", f"{name} failed. Serving goes on.", error)

    def internal_error(self, error: Exception) -> None:
        """Report a bug of ours, which was caught on its way to the app."""
        self.faults.report("internal_error", "Something went unmeasured. Serving goes on.", error)

    def attach_to_app(self) -> None:
        """From now on the services run only in processes that serve requests."""
        self._standalone_pid = None
        if self.metrics.identity:
            self.metrics.identity.serves_app()

    def start(self, *, strict: bool = False, serving: bool = False) -> None:
        """Open what this process needs. A failure raises only with `strict`, which is for start-up.

        Services run where requests are served, or in the process that made a recorder with no app.
        A pool's process that only runs steps may outlive the server, and would keep its port.
        """
        if strict and self._start_failed:
            self.close()  # It was first used before start-up, when it could not raise.
        try:
            self._start(strict, serving)
        except Exception:
            self.close()
            raise

    def warn_of_late_start(self) -> None:
        """Say what an app has missed, now that a request is starting it instead of a lifespan."""
        missed = ["metrics_address was closed"] if self.has_listener else []
        if any(each.samples_while_idle for each in self.attachments):
            missed.append("no system metric was taken")
        if missed and self._standalone_pid is None and not self._closed:
            warn(
                f"The app got no lifespan event, so until this first request {' and '.join(missed)}"
                ". Turn the server's lifespan on, instrument the outermost app and not a mounted "
                "one, or call get_recorder(app).start() in each worker."
            )

    def _start(self, strict: bool, serving: bool) -> None:
        actions: list[Callable[[], None]] = []
        with self._state_lock:
            if not self.started:
                self.started, self._start_failed, self._closed = True, False, False
                _started_pipelines.add(self)
                actions.append(lambda: self._open_store(strict))
                actions += [each.start for each in self.attachments]
            if not self.serving and (serving or strict or self._standalone_pid == os.getpid()):
                self.serving = True
                actions += [each.start for each in self._services]
        watch_child_exit()
        for action in actions:
            try:
                action()
            except Exception as error:
                if strict:
                    raise
                self._start_failed = True
                self.faults.report("start_error", f"Stepwatch could not start: {error}", error)
        if actions and self._closed:  # Another thread closed it meanwhile, and missed some of that.
            self.close()

    def _open_store(self, strict: bool) -> None:
        self.store.open(strict=strict)
        with self.store.lock:  # The gauges show zero before the first request.
            for gauge in (self.metrics.in_flight, self.metrics.waiting):
                gauge[self.labeler.host_labels.key][0] += 0

    def close(self) -> None:
        """Flush the exporters and stop the services. The numbers stay, and use starts it again."""
        with self._state_lock:
            # Ours can start again by themselves. A user's exporter is closed once for each start.
            built_in = [each for each in self.exporters if isinstance(each, BuiltInExporter)]
            exporters = built_in if self._closed else self.exporters
            self.started, self.serving, self._closed = False, False, True
            _started_pipelines.discard(self)
        for service in self._services:
            self.guard(service.close)
        for exporter in exporters:
            if close := getattr(exporter, "close", None):
                self.guard(close)
        self.guard(self.store.repair)

    def app_started(self) -> None:
        """Start with an app's lifespan, and raise if that fails."""
        self.start(strict=True)
        mark_process_as_serving()
        self._running_apps += 1

    def app_stopped(self) -> None:
        """Close, unless another app that shares the recorder is still running."""
        self._running_apps -= 1
        if self._running_apps <= 0:
            self.close()
        flush_warnings()  # The server may now end the process by a signal, which skips atexit.


_started_pipelines: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


def _close_all() -> None:
    for pipeline in list(_started_pipelines):
        if pipeline.started:
            pipeline.close()


at_exit(ExitStage.CLOSE_RECORDERS, _close_all)
