"""Hands what capture measured to the exporters, and keeps their faults from the app."""

import atexit
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Sequence, Set
from functools import cache
from typing import Any, Protocol

from .._store import join_no_more, watch_forks
from .exporter import BuiltIn, Exporter, Tracer
from .host import Host
from .records import Labels


class Service(Protocol):
    """Something that runs from start-up to shutdown."""

    def start(self) -> None: ...

    def close(self) -> None: ...


class Pipeline:
    def __init__(
        self,
        host: Host,
        exporters: Sequence[Exporter],
        clock: Callable[[], float],
        new_id: Callable[[], str],
    ) -> None:
        self.host = host
        self.store, self.labeler, self.faults = host.store, host.labeler, host.faults
        self.in_flight, self.fixed = host.in_flight, host.labeler.fixed.key
        self.clock, self.new_id = clock, new_id
        self.services: list[Service] = []
        self.standalone_in: int | None = os.getpid()  # None once it serves an app
        self.idle: Any = None  # Capture's stand-in for a request, for steps outside any.
        # Capture's shortcuts. They hold cells and exporters, so this is emptied when those change.
        self.cache: dict[object, Any] = {}
        self.connect(exporters)
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        self.started = self.serving = self._start_failed = self._closed = False
        self.cache.clear()
        self._lifespans = 0
        self._starting = threading.RLock()

    def connect(self, exporters: Sequence[Exporter]) -> None:
        self.exporters = tuple(exporters)
        self._built_in = [each for each in exporters if isinstance(each, BuiltIn)]
        self.tracer: Tracer | None = next((e._tracer for e in self._built_in if e._tracer), None)
        self.quick: Set[str] = frozenset() if self.tracer else self.labeler.steps.known
        self.emit_request, self.emit_step = self._emitter("on_request"), self._emitter("on_step")
        alone = self._built_in[0] if len(self._built_in) == len(exporters) == 1 else None
        offers = alone and _overrides(alone, "_request_shortcut") and alone._reads_drafts()
        self.only = alone if offers else None  # the source of shortcuts
        self.cache.clear()

    def _emitter(self, method: str) -> Callable[[Any], None]:
        """Return a function that gives a draft to each exporter, frozen once if any needs that."""
        hooks = [
            (getattr(each, method), isinstance(each, BuiltIn) and each._reads_drafts())
            for each in self.exporters
            if hasattr(each, method) and _overrides(each, method)
        ]

        def emit(draft: Any) -> None:
            record = None
            for hook, reads_drafts in hooks:
                try:
                    hook(draft if reads_drafts else (record := record or draft.freeze()))
                except Exception as error:
                    self._failed(hook, error)

        return emit

    def add_service(self, service: Service) -> None:
        self.services.append(service)
        if self.serving:
            service.start()

    def emit_batch(self, labels: Labels, size: int) -> None:
        for exporter in self._built_in:
            self.guard(exporter._on_batch, labels, size)

    def guard(self, hook: Callable[..., object], *args: object) -> None:
        """Call an exporter's or tracer's method."""
        try:
            hook(*args)
        except Exception as error:
            self._failed(hook, error)

    def _failed(self, hook: object, error: Exception) -> None:
        name = getattr(hook, "__qualname__", "An exporter")
        self.faults.report("exporter_error", f"{name} failed. Serving goes on.", error)

    def protect(self, function: Callable[..., object], *args: object) -> None:
        """Call our own code, from the app's."""
        try:
            function(*args)
        except Exception as fault:
            self.internal_error(fault)

    def internal_error(self, fault: Exception) -> None:
        self.faults.report("internal_error", "Something went unmeasured. Serving goes on.", fault)

    def start(self, *, strict: bool = False, serving: bool = False) -> None:
        """Open what this process needs. Only with `strict`, at start-up, does a failure raise.

        Services run only where requests are served, or where a recorder with no app was made. A
        pool's process that just runs steps may outlive the server, and would keep its port.
        """
        with self._starting:
            if strict and self._start_failed:
                self.close()  # It was first used before start-up, when it could not raise.
            actions: list[Callable[[], None]] = []
            if not self.started:
                self.started, self._start_failed, self._closed = True, False, False
                _running.add(self)
                _close_at_child_exit(os.getpid())
                actions += [lambda: self._open_store(strict), *(e._start for e in self._built_in)]
            if not self.serving and (serving or strict or self.standalone_in == os.getpid()):
                self.serving = True
                actions += [each.start for each in self.services]
            for action in actions:
                try:
                    action()
                except Exception as error:
                    if strict:
                        self.close()
                        raise
                    self._start_failed = True
                    self.faults.report("start_error", f"Stepwatch could not start: {error}", error)

    def _open_store(self, strict: bool) -> None:
        self.store.open(strict=strict)
        with self.store.lock:
            for gauge in (self.host.in_flight, self.host.waiting):
                gauge[self.fixed][0] += 0

    def close(self) -> None:
        """Flush the exporters and stop the services. The numbers stay, and use starts it again."""
        with self._starting:
            # Ours can start again by themselves. A user's exporter is closed once for each start.
            exporters = self._built_in if self._closed else self.exporters
            self.started, self.serving, self._closed = False, False, True
            self.cache.clear()
            _running.discard(self)
            for each in (*self.services, *exporters):
                if close := getattr(each, "close", None):
                    self.guard(close)

    def lifespan_began(self) -> None:
        self.start(strict=True)
        join_no_more()
        self._lifespans += 1

    def lifespan_ended(self) -> None:
        """Close, unless another app that shares the recorder is still running."""
        self._lifespans -= 1
        if self._lifespans <= 0:
            self.close()


def _overrides(exporter: object, method: str) -> bool:
    return getattr(type(exporter), method, None) is not getattr(BuiltIn, method)


_running: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for pipeline in list(_running):
        if pipeline.started:
            pipeline.close()


@cache
def _close_at_child_exit(pid: int) -> None:
    # A process that `multiprocessing` forked skips atexit.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
