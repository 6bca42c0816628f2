"""`TorchServeExporter`: turns requests and steps into TorchServe's metrics."""

import os
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

from .._core.checks import check_flag
from .._core.exporters import BuiltInExporter
from .._core.metrics import RecorderMetrics
from .._core.records import RequestRecord, StepRecord, legacy_times
from .._core.schema import DEFAULT_VERSION, Model, label_value
from .._runtime import ExitStage, at_exit
from .._scrape.family import Family
from .._scrape.source import ScrapeSource
from .._store import Totals, Values
from ._archive import read_manifest, read_model_yaml
from ._catalog import BUILT_IN, GPU_UNITS, HOST_UNITS, MODEL_DIMENSIONS, STEP_PREFIX, Declaration
from ._context import Context
from ._handler_metrics import MetricCache
from ._inputs import require
from ._logs import check_directory
from ._router import Router, Update
from ._settings import ServerSettings, find_properties
from ._system import SystemSampler
from ._yaml import load_catalog

MAX_EARLY = 100_000  # Updates that are kept from before the exporter has a recorder.
_MAX_SELF_TIMED = 10_000

_PathOption = str | os.PathLike[str] | None
_HOST = ("Host",)
_HANDLER_TIMES = ("HandlerTime", "PredictionTime")


class TorchServeExporter(BuiltInExporter):
    """TorchServe's metrics, in its log files and its scrape format.

    An option that is left out comes from the variable in brackets, if that is set.

    Args:
        mode: `log` (the default), `prometheus` or `legacy` (TS_METRICS_MODE).
        metrics_config: A metrics.yaml, in place of the built-in one (TS_METRICS_CONFIG).
        auto_detect: Also emit a handler's undeclared metrics (TS_MODEL_METRICS_AUTO_DETECT).
        log_dir: The folder of the two log files; `logs` by default (METRICS_LOCATION).
        max_archives: How many rotated files to keep of each log. By default none is deleted.
    """

    def __init__(
        self,
        *,
        mode: str | None = None,
        metrics_config: _PathOption = None,
        auto_detect: bool | None = None,
        log_dir: _PathOption = None,
        max_archives: int | None = None,
    ) -> None:
        if not isinstance(mode, str | None):
            raise TypeError(f"mode must be 'log', 'prometheus' or 'legacy', not {mode!r}.")
        settings = ServerSettings(
            metrics_mode=mode,
            metrics_config=_path("metrics_config", metrics_config),
            model_metrics_auto_detect=(
                None if auto_detect is None else str(check_flag("auto_detect", auto_detect))
            ),
        )
        self._set_up(settings, _path("log_dir", log_dir), max_archives)

    @classmethod
    def from_properties(cls, path: _PathOption = None, *, max_archives: int | None = None) -> Self:
        """Follow a config.properties, and serve at its `metrics_address`, not on the app's port.

        Without `path`, the file is that of TS_CONFIG_FILE, or else the one in the working
        directory. With no file at all, the `TS_*` variables apply directly. `max_archives` is how
        many rotated files to keep of each log.
        """
        given = _path("path", path)
        settings = ServerSettings(find_properties() if given is None else Path(given))
        exporter = cls.__new__(cls)  # `__init__` would read variables that the file rules out.
        exporter._remake = partial(cls.from_properties, path, max_archives=max_archives)
        exporter._set_up(settings, None, max_archives)
        exporter._served = settings.flag("enable_metrics_api", True)
        if exporter._served:
            exporter._address, exporter._tls_files = settings.address(), settings.tls_files()
        return exporter

    def _set_up(
        self, settings: ServerSettings, log_dir: str | None, max_archives: int | None
    ) -> None:
        if max_archives is not None and (type(max_archives) is not int or max_archives < 1):
            raise ValueError(f"max_archives must be 1 or more, or None, not {max_archives!r}.")
        self._metrics: RecorderMetrics | None = None
        self._served = True
        self._address: str | None = None
        self._tls_files: tuple[str, str] | None = None
        self._max_archives = max_archives
        self._settings = settings
        self._mode = settings.mode()
        path = settings.metrics_config()
        self._catalog = load_catalog(path, self._mode) if path else BUILT_IN
        self._auto_detect = settings.flag("model_metrics_auto_detect", False)
        folder = log_dir or os.environ.get("METRICS_LOCATION", "").strip() or "logs"
        self._log_dir = Path(folder).absolute()
        if self._mode != "prometheus":
            check_directory(self._log_dir)
        self._interval = None
        declared = not self._catalog.frontend.keys().isdisjoint([*HOST_UNITS, *GPU_UNITS])
        if declared and not settings.flag("disable_system_metrics", False):
            require("psutil")
            self._interval = settings.interval_seconds()
        self._cache = MetricCache(self._catalog.model, self._take_from_handler)
        self._early: deque[Callable[[], None]] = deque()
        self._early_dropped = 0
        self._models: set[Model] = set()  # Those that have a context.
        # The times that a handler emits itself, by name and model. We then leave them to it.
        self._self_timed: set[tuple[str, str]] = set()

    def context(self, model_name: str, *, model_dir: _PathOption = None) -> Context:
        """Return what a handler takes as its `context`. It works before `instrument()`, too.

        Args:
            model_name: The model's name. A request that names it is counted under it at once.
            model_dir: An unpacked model archive, whose manifest and model YAML the context gets.
        """
        if not isinstance(model_name, str) or not model_name:
            raise ValueError(f"model_name must be a non-empty string, not {model_name!r}.")
        context = Context(model_name, self._cache)
        limits_pixels = self._settings.flag("limit_max_image_pixels", True)
        context.system_properties["limit_max_image_pixels"] = limits_pixels
        if folder := _path("model_dir", model_dir):
            context.system_properties["model_dir"] = os.path.abspath(folder)
            context.manifest = read_manifest(Path(folder))
            context.model_yaml_config = read_model_yaml(Path(folder), context.manifest)
        version = context.manifest["model"].get("modelVersion", DEFAULT_VERSION)
        self._models.add(model := (label_value(model_name), label_value(version)))
        if self._metrics:
            self._metrics.labeler.trust(model)
        return context

    def report_worker_load_time(self, worker_name: str, seconds: float) -> None:
        """Emit `WorkerLoadTime`: how long a worker took to import and initialize its handler."""
        self._worker_time("WorkerLoadTime", seconds, (label_value(worker_name), "Host"))

    def report_worker_thread_time(self, seconds: float) -> None:
        """Emit `WorkerThreadTime`: how long a worker spent on one batch outside the handler."""
        self._worker_time("WorkerThreadTime", seconds, _HOST)

    def _worker_time(self, name: str, seconds: float, values: Values) -> None:
        now = time.time()
        self._run_or_keep(lambda: self._frontend(name, now, seconds * 1e3 // 1, values))

    def _attachment(self) -> ScrapeSource:
        return ScrapeSource(
            attach=self._attach,
            start=self._start,
            samples_while_idle=self._interval is not None,
            kept_in=self._metrics,
            families=self._families,
            served=self._served,
            address=self._address,
            tls_files=self._tls_files,
        )

    def _attach(self, metrics: RecorderMetrics) -> None:
        if self._metrics is None:
            router = Router(
                metrics,
                self._catalog,
                self._mode,
                self._auto_detect,
                self._log_dir,
                self._max_archives,
            )
            self._router = router
            self._sampler = self._interval and SystemSampler(
                metrics, router.frontend, self._interval
            )
            self._metrics = metrics
            for model in self._models:
                metrics.labeler.trust(model)
            _attached.add(self)

    def _start(self) -> None:
        self._route_early_updates()
        for file in self._router.files:
            file.create()
        if self._sampler:
            self._sampler.start()

    def close(self) -> None:
        """Write the queued lines, and stop sampling."""
        if self._metrics:
            self._route_early_updates()
            self._flush()

    def _flush(self) -> None:
        if self._sampler:
            self._sampler.close()
        for file in self._router.files:
            file.close()

    def _take_from_handler(self, update: Update) -> None:
        name = update.declaration.name
        is_a_time_of_ours = name in _HANDLER_TIMES or name.startswith(STEP_PREFIX)
        if is_a_time_of_ours and update.values and len(self._self_timed) < _MAX_SELF_TIMED:
            self._self_timed.add((name, update.values[0]))  # `ModelName` is their first dimension.
        self._run_or_keep(lambda: self._router.update(update))

    def _run_or_keep(self, update: Callable[[], None]) -> None:
        """Make an update for the app's own code, or keep it until there is a recorder."""
        if (metrics := self._metrics) is None:
            if len(self._early) < MAX_EARLY:
                self._early.append(update)
            else:
                self._early_dropped += 1
            return
        try:
            if self._early:
                self._route_early_updates()
            update()
        except Exception as error:
            metrics.faults.report("exporter_error", "A handler's metric was lost.", error)

    def _route_early_updates(self) -> None:
        """Make the updates that were kept. `_attach` cannot, because it must open no file."""
        assert self._metrics is not None
        with self._metrics.store.lock:
            while self._early:
                self._early.popleft()()
            dropped, self._early_dropped = self._early_dropped, 0
        if dropped:
            self._metrics.faults.count("early_updates_full", dropped)

    def on_request(self, record: RequestRecord, /) -> None:
        """Emit a finished request's counts and times, and those of its steps."""
        now, status = time.time(), record.status
        model = record.model_name, record.model_version
        counted = record.inference and status != 404
        if counted:
            self._frontend("ts_inference_requests_total", now, 1.0, model)
        # TorchServe counts the replies that it begins, and takes any other status for a 5XX.
        if status is not None and (status, record.outcome) != (499, "cancelled"):
            digit = status // 100 if status // 100 in (2, 4) else 5
            self._frontend(f"Requests{digit}XX", now, 1.0, _HOST)
        for step in record.steps:
            if not step.shared:
                self._step(step, now)
        if counted and record.outcome == "ok":
            latency, queue = legacy_times(record)
            queue_microseconds = round(queue * 1e6, 3)
            self._frontend("ts_inference_latency_microseconds", now, round(latency * 1e6, 3), model)
            self._frontend("ts_queue_latency_microseconds", now, queue_microseconds, model)
            self._frontend("QueueTime", now, queue_microseconds // 1000, _HOST)
            if ids := _ids_of_handler_times(record):
                times = {"HandlerTime": record.steps_span, "PredictionTime": latency - queue}
                for name, seconds in times.items():
                    writer = self._router.model.get(name)
                    if writer and seconds is not None and (name, model[0]) not in self._self_timed:
                        writer.update(now, round(seconds * 1e3, 2), (model[0], "Model"), ids)

    def on_step(self, record: StepRecord, /) -> None:
        """Emit the time of a step that no request's record counts."""
        self._step(record, time.time())

    def _frontend(self, name: str, now: float, value: float, values: Values) -> None:
        if writer := self._router.frontend.get(name):
            writer.update(now, value, values)

    def _step(self, step: StepRecord, now: float) -> None:
        metric = _step_metric(step.name)
        if step.error_type is None and (metric.name, step.model_name) not in self._self_timed:
            ids = step.batch or ((step.request_id,) if step.request_id else ())
            values = step.model_name, "Model"
            self._router.update(Update(now, metric, step.duration * 1e3, values, ids))

    def _families(self, totals: Totals) -> Iterable[Family]:
        return self._router.families(totals)


def _path(option: str, path: object) -> str | None:
    if not isinstance(path, str | os.PathLike | None) or path == "":
        raise TypeError(f"{option} must be a path, not {path!r}.")
    return None if path is None else os.fsdecode(path)


def _ids_of_handler_times(record: RequestRecord) -> Values:
    """Return the ids to log with a request's times: a batch's for its first, none for the rest."""
    batched = [step for step in record.steps if step.batch]
    if not batched:
        return (record.request_id,)
    return next((step.batch for step in batched if not step.shared), ())


@lru_cache(maxsize=1024)
def _step_metric(step: str) -> Declaration:
    name = STEP_PREFIX + re.sub(r"[^A-Za-z0-9_]", "_", step)
    return Declaration(name, "gauge", "Milliseconds", (*MODEL_DIMENSIONS, "Hostname"))


_attached: "weakref.WeakSet[TorchServeExporter]" = weakref.WeakSet()


def _flush_all() -> None:
    """A handler can log in a process whose recorder never started, and so is not closed."""
    for exporter in list(_attached):
        exporter._flush()


at_exit(ExitStage.FLUSH_EXPORTERS, _flush_all)
