"""`Recorder` and `configure`: where options become a pipeline, exporters and an endpoint."""

import inspect
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar, Unpack

from starlette.types import ASGIApp, Scope

from ._app_metrics import Counter, Gauge, Histogram, declare
from ._capture.exchange import SCOPE_KEY
from ._capture.runs import Idle, make_newest
from ._core import ids
from ._core.checks import DEFAULT_BUCKETS, as_tuple, check_buckets, check_flag
from ._core.exporter import BuiltIn, Exporter
from ._core.host import Host
from ._core.pipeline import Pipeline
from ._core.schema import DimensionSchema
from ._options import EndpointOptions, RecorderOptions, check_keywords, check_path
from ._scrape.endpoint import Endpoint
from ._scrape.listener import Listener
from ._scrape.page import Source
from ._store import Spec
from .exporters import LatencyLogExporter, PrometheusExporter

_M = TypeVar("_M", Counter, Gauge, Histogram)


class Recorder:
    """One set of counts, with its labels and exporters. `configure()` makes it.

    It holds no file, thread or port until it is used or started.
    """

    def __init__(self, **options: Unpack[RecorderOptions]) -> None:
        check_keywords("configure()", options, RecorderOptions.__optional_keys__)
        exporters = _exporters(options)
        host = _host(_schema(options), options.get("name"), exporters)
        self._pipeline = Pipeline(
            host,
            exporters,
            _checked(options, "clock", time.perf_counter),
            ids.as_text(_checked(options, "new_id", ids.new_uuid)),
        )
        self._sources = [each for each in exporters if isinstance(each, Source)]
        self._metrics: dict[str, Any] = {}
        self._endpoint_options: EndpointOptions = {}
        self._endpoint = self._add_endpoint(options)
        for exporter in exporters:
            if isinstance(exporter, BuiltIn):
                exporter._bind(host)
        self._pipeline.idle = Idle(self._pipeline)
        make_newest(self._pipeline.idle)

    @property
    def exporters(self) -> tuple[Exporter, ...]:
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
        buckets: Iterable[float] = DEFAULT_BUCKETS,
    ) -> Histogram:
        """Declare a histogram of the app's own."""
        spec = declare(self._pipeline, "histogram", name, help, labels, check_buckets(buckets))
        return self._declared(Histogram, spec)

    def _declared(self, kind: type[_M], spec: Spec) -> _M:
        if not any(isinstance(each, PrometheusExporter) for each in self.exporters):
            raise ValueError(f"{spec.name} needs a PrometheusExporter. Add one to exporters=[...].")
        metric: _M = self._metrics.setdefault(
            spec.name.removesuffix("_total"), kind(self._pipeline, spec)
        )
        if metric._spec != spec:
            raise ValueError(f"{spec.name} is already declared otherwise. Give it another name.")
        return metric

    def _add_endpoint(self, given: EndpointOptions) -> Endpoint:
        """Make an endpoint for these options over the recorder's own, and its listener if any."""
        options: Any = {**self._endpoint_options, **given}
        if (path := options.get("metrics_path")) is not None:
            check_path("metrics_path", path)
        if not self._sources and any(map(options.get, EndpointOptions.__optional_keys__)):
            raise ValueError(
                "The metrics_* options need an exporter that has metrics to serve. Add "
                "PrometheusExporter() to exporters=[...], or leave them out."
            )
        endpoint = Endpoint(self._pipeline, self._sources, options.get("metrics_token"), _forget)
        address = given.get("metrics_address")
        if not self._endpoint_options and "metrics_address" not in given:
            address = next((each._address for each in self._sources if each._address), None)
        if address is not None:
            listener = Listener(self._pipeline, endpoint, address, path or "/metrics")
            self._pipeline.add_service(listener)
        if not self._endpoint_options:
            options["metrics_address"] = address
            self._endpoint_options = options
        return endpoint


def configure(**options: Unpack[RecorderOptions]) -> Recorder:
    """Make a recorder, for code with no ASGI app or to share between apps.

    Steps outside a request go to the newest recorder. A process that a server spawned calls this
    to join the server's totals. docs/guide.md lists the options.
    """
    return Recorder(**options)


def _forget(scope: Scope) -> None:
    if exchange := scope.get(SCOPE_KEY):
        exchange.forget()


def _checked(options: Any, option: str, default: Callable[[], Any]) -> Callable[[], Any]:
    function: Callable[[], Any] = options.get(option, default)
    if not callable(function):
        raise TypeError(f"{option} must be a function with no arguments, not {function!r}.")
    return function


def _schema(options: RecorderOptions) -> DimensionSchema:
    schema = options.get("schema") or DimensionSchema()
    if not isinstance(schema, DimensionSchema):
        raise TypeError(f"schema must be a DimensionSchema, not {schema!r}.")
    model: Any = {}
    for option in ("model_name", "model_version"):
        if (value := options.get(option)) is not None:
            if getattr(schema, option) not in (None, value):
                raise ValueError(f"{option} is given both directly and in schema. Keep one.")
            model[option] = value
    return replace(schema, **model)


def _exporters(options: RecorderOptions) -> list[Exporter]:
    given = options.get("exporters")
    exporters = [PrometheusExporter()] if given is None else list(as_tuple("exporters", given))
    for each in exporters:
        if inspect.isclass(each):
            raise TypeError(f"exporters takes objects, not classes. Write {each.__name__}().")
        if not callable(getattr(each, "on_request", None)):
            raise TypeError(f"exporters: {each!r} has no on_request(record) method. Add one.")
        for name in ("on_request", "on_step", "close"):
            if inspect.iscoroutinefunction(getattr(each, name, None)):
                raise TypeError(
                    f"exporters: make {name} of {each!r} a plain def. It is not awaited."
                )
    # Two of these would write to the same cells or make the same spans.
    sole = [type(e) for e in exporters if isinstance(e, BuiltIn) and (e._shares or e._tracer)]
    if len({*sole}) < len(sole) or len({*map(id, exporters)}) < len(exporters):
        raise ValueError("exporters holds one exporter twice, which would count double. Keep one.")
    logs = check_flag("enable_latency_logging", options.get("enable_latency_logging", False))
    if logs and not any(isinstance(each, LatencyLogExporter) for each in exporters):
        exporters.append(LatencyLogExporter())
    return exporters


def _host(schema: DimensionSchema, name: str | None, exporters: list[Exporter]) -> Host:
    """Return a new host, unless an exporter already has numbers in one."""
    sharing = [each for each in exporters if isinstance(each, BuiltIn) and each._shares]
    hosts = {each._host for each in sharing if each._host}
    if len(hosts) > 1 or any((host.schema, host.name) != (schema, name) for host in hosts):
        raise ValueError(
            "An exporter in exporters already belongs to a recorder with other options. Make a new "
            "exporter, or share the recorder through recorder=."
        )
    return hosts.pop() if hosts else Host(schema, name, shared=bool(sharing))
