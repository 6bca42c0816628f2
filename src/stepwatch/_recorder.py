"""`Recorder` and `configure`: where options become a pipeline, exporters and an endpoint."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeVar, Unpack

from starlette.types import ASGIApp

from ._app_metrics import Counter, Gauge, Histogram, check_no_clash, declare
from ._asgi.exchange import discard_request
from ._capture import blocks
from ._capture.long_requests import LongRequests
from ._capture.runs import set_default_pipeline
from ._core.catalog import COARSE_BUCKETS
from ._core.checks import check_buckets, check_path
from ._core.exporters import Exporter
from ._core.metrics import RecorderMetrics
from ._core.pickling import PickledAsItsOptions
from ._core.pipeline import Pipeline
from ._core.schema import named_model
from ._diagnosis.diagnoser import Diagnoser
from ._diagnosis.signals import SignalsService, signals
from ._live import Publisher
from ._options import RecorderKeywords, RecorderOptions, checked_keywords, resolve_recorder_options
from ._scrape.endpoint import Endpoint
from ._scrape.listener import Listener
from ._scrape.source import scrape_sources
from ._store import Spec
from .exporters import PrometheusExporter

_M = TypeVar("_M", Counter, Gauge, Histogram)


class Recorder(PickledAsItsOptions):
    """One set of counts, with its labels and exporters. It takes the options of `configure()`.

    It holds no file, thread or port until it is used or started. As a context manager, it starts
    and closes.
    """

    _newest: ClassVar["Recorder | None"] = None  # For `stepwatch.auto` to find the app's own.

    def __init__(self, **options: Unpack[RecorderKeywords]) -> None:
        given = checked_keywords("configure()", options, RecorderKeywords)
        self._options = resolved = resolve_recorder_options(given)
        self._remake.keywords.update(exporters=resolved.exporters, log_file=None)
        metrics = _metrics_for(resolved)
        self._pipeline = pipeline = Pipeline(metrics, resolved.exporters)
        pipeline.set_sources(resolved.clock, resolved.new_id)
        self._scraped = scrape_sources(resolved.exporters)
        self._app_metrics: dict[str, Any] = {}
        self._publisher = Publisher(pipeline, diagnose=resolved.diagnose)
        self._endpoint = self._add_endpoint(resolved.endpoint)
        for attachment in pipeline.attachments:
            attachment.attach(metrics)
            for observer in attachment.observers:
                pipeline.add_observer(observer)
        pipeline.add_observer(signals)
        pipeline.add_service(SignalsService(metrics))
        pipeline.add_service(LongRequests(pipeline))
        pipeline.add_service(self._publisher)
        if resolved.diagnose:
            pipeline.add_observer(self._publisher)
            self._diagnoser.set_sampling(True)
        set_default_pipeline(pipeline)
        Recorder._newest = self

    @cached_property
    def _diagnoser(self) -> Diagnoser:
        """The observer that measures waits and samples. It costs nothing until it is asked for."""
        diagnoser = Diagnoser(self._pipeline)
        self._pipeline.add_observer(diagnoser)
        self._pipeline.add_service(diagnoser)
        return diagnoser

    @property
    def exporters(self) -> tuple[Exporter, ...]:
        """The exporters that get this recorder's records."""
        return self._pipeline.exporters

    @property
    def metrics_app(self) -> ASGIApp:
        """The metrics endpoint, to mount behind the app's own authentication."""
        return self._endpoint

    def start(self) -> None:
        """Start now, not at first use, and raise if `metrics_address` cannot be opened."""
        self._pipeline.start(strict=True)

    def close(self) -> None:
        """Flush and close the exporters and the listener. An app's shutdown, or exit, does this."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def request(
        self,
        id: str | None = None,
        *,
        model_name: str | None = None,
        model_version: str | int | None = None,
    ) -> blocks.request:
        """Record a block or a function's calls in this recorder, as `stepwatch.request` does."""
        block = blocks.request(id, model_name=model_name, model_version=model_version)
        return block._recorded_in(self._pipeline)

    def remove_model(self, name: str, version: str | int | None = None) -> None:
        """Take an unloaded model's series out of every worker's scrape, and free their room.

        Call it in any one process, once the model's requests have ended. Whatever is recorded for
        the model later starts from zero. `version` is `default` if left out. It never raises.
        """
        pipeline = self._pipeline
        try:
            if (model := named_model(name, version)) is None:
                return pipeline.faults.report("bad_value", "remove_model() needs a model's name.")
            if not pipeline.started:
                pipeline.start()
            pipeline.labeler.remove(model)
        except Exception as error:
            pipeline.internal_error(error)

    def counter(self, name: str, help: str = "", *, labels: Iterable[str] = ()) -> Counter:
        """Declare a counter of the app's own. Its name gets `_total` if it lacks that."""
        return self._declared(Counter, declare(self._pipeline, "counter", name, help, labels))

    def gauge(
        self,
        name: str,
        help: str = "",
        *,
        labels: Iterable[str] = (),
        mode: Literal["sum", "max", "latest"] = "sum",
    ) -> Gauge:
        """Declare a gauge: the sum or the largest over live workers, or the latest set by any."""
        if mode not in ("sum", "max", "latest"):
            raise ValueError(f"mode must be 'sum', 'max' or 'latest', not {mode!r}.")
        return self._declared(Gauge, declare(self._pipeline, mode, name, help, labels))

    def histogram(
        self,
        name: str,
        help: str = "",
        *,
        labels: Iterable[str] = (),
        buckets: Iterable[float] = COARSE_BUCKETS,
    ) -> Histogram:
        """Declare a histogram of the app's own. `buckets` are its upper bounds."""
        spec = declare(self._pipeline, "histogram", name, help, labels, check_buckets(buckets))
        return self._declared(Histogram, spec)

    def _declared(self, kind: type[_M], spec: Spec) -> _M:
        if not any(isinstance(each, PrometheusExporter) for each in self.exporters):
            raise ValueError(f"{spec.name} needs a PrometheusExporter. Add one to exporters=[...].")
        check_no_clash(spec, [each._spec for each in list(self._app_metrics.values())])
        metric: _M = self._app_metrics.setdefault(
            spec.name.removesuffix("_total"), kind(self._pipeline, spec, self._declared)
        )
        if metric._spec != spec:
            raise ValueError(f"{spec.name} is already declared otherwise. Give it another name.")
        return metric

    def _add_endpoint(self, options: dict[str, Any]) -> Endpoint:
        """Make an endpoint, with a listener if `options` has an address.

        An app that shares this recorder may give options of its own, which override the recorder's.
        """
        merged = self._options.endpoint | options
        if (path := merged.get("metrics_path")) is not None:
            check_path("metrics_path", path)
        if not self._scraped and any(merged.values()):
            raise ValueError(
                "The metrics_* options need an exporter that has metrics to serve. Add "
                "PrometheusExporter() to exporters=[...], or leave them out."
            )
        pipeline, token = self._pipeline, merged.get("metrics_token")
        gather_live = self._publisher.gather if self._options.diagnose else None
        endpoint = Endpoint(pipeline, self._scraped, token, discard_request, gather_live)
        if (address := options.get("metrics_address")) is not None:
            tls_files = next(filter(None, (each.tls_files for each in self._scraped)), None)
            pipeline.has_listener = True
            pipeline.add_service(
                Listener(pipeline, endpoint, address, path or "/metrics", tls_files)
            )
        return endpoint


def configure(**options: Unpack[RecorderKeywords]) -> Recorder:
    """Make a recorder, for code with no ASGI app or to share between apps.

    Steps outside a request go to the newest recorder. A process that a server spawned calls this
    to join the server's totals. A bad option raises here.

    Args:
        **options: Those of `instrument`, from `model_name` to `metrics_token`.
    """
    return Recorder(**options)


def _metrics_for(options: RecorderOptions) -> RecorderMetrics:
    """Return new metrics, unless one of the exporters already keeps its numbers in some."""
    sources = scrape_sources(options.exporters)
    in_use = {each.kept_in for each in sources if each.kept_in}
    wanted = options.schema, options.name
    if len(in_use) > 1 or any((each.schema, each.name) != wanted for each in in_use):
        raise ValueError(
            "An exporter in exporters already belongs to a recorder with other options. Make a new "
            "exporter, or share the recorder through recorder=."
        )
    return in_use.pop() if in_use else RecorderMetrics(*wanted, shared=bool(sources))
