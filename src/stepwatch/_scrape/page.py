"""One scrape: the families of every exporter and the app's own, with no name printed twice."""

import os
from collections.abc import Collection, Iterable, Sequence
from copy import copy

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.registry import Collector

from .._core.exporter import BuiltIn
from .._core.faults import Faults
from .._store import Snapshot
from .family import Family, Metrics

TEXT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS_TYPE = "application/openmetrics-text; version=1.0.0; charset=utf-8"


class Source(BuiltIn):
    """An exporter that has something to show in a scrape."""

    _shares = True

    _registry: Collector | None = None
    """The app's own metrics, to be shown too."""

    _openmetrics = False
    """Whether to answer in OpenMetrics when asked."""

    _address: str | None = None
    """A default for `metrics_address`."""

    _serves = True
    """False turns the endpoint off, unless an option or another exporter asks for it."""

    def _families(self, snapshot: Snapshot) -> Iterable[Family]:
        raise NotImplementedError


def our_families(sources: Sequence[Source]) -> dict[str, Family]:
    families: dict[str, Family] = {}
    host = sources[0]._host if sources else None
    snapshot = host.store.read() if host else {}
    for source in sources if host else ():
        for family in source._families(snapshot):
            if family.wins or family.name not in families:
                families[family.name] = family
    return families


def render(
    sources: Sequence[Source], names: Collection[str] = (), *, open_metrics: bool = False
) -> bytes:
    """Return a scrape. With `names`, only the samples that have one of them."""
    ours = our_families(sources)
    faults = sources[0]._host.faults if sources and sources[0]._host else None
    taken = {name: family for family in ours.values() for name in family.sample_names()} | ours
    added: dict[str, Metric] = {}
    others = []
    for metric in _theirs(sources, faults):
        name = metric.name + "_total" * (metric.type == "counter")
        clashes = {name, *(sample.name for sample in metric.samples)} & taken.keys()
        if not clashes and not (open_metrics and {metric.name, f"{name}_total"} & ours.keys()):
            others.append(metric)
        elif name in ours and metric.type == ours[name].type:
            added[name] = _for_other_models(metric, ours[name])
        elif faults and metric.samples and metric.type != "unknown":
            faults.report(
                "name_clash", f"The app's metric {name!r} has one of our names. Rename it."
            )

    if open_metrics:
        metrics = [family.metric() for family in ours.values()]
        for name, metric in zip(ours, metrics, strict=True):
            metric.samples += added[name].samples if name in added else ()
        metrics += others
        for metric in metrics if names else ():
            metric.samples = [sample for sample in metric.samples if sample.name in names]
        shown = [metric for metric in metrics if metric.samples or not names]
        return bytes(openmetrics.generate_latest(Metrics(shown)))  # type: ignore[no-untyped-call]

    texts = [
        family.text() + (_text([added[name]]).split("\n", 2)[2] if name in added else "")
        for name, family in ours.items()
        if not names or not family.sample_names().isdisjoint(names)
    ]
    texts.append(_text(others))
    text = "".join(texts)
    return (_only(text, names) if names else text).encode(errors="replace")


def _theirs(sources: Sequence[Source], faults: Faults | None) -> Iterable[Metric]:
    collectors = [source._registry for source in sources if source._registry is not None]
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if REGISTRY in collectors and directory and os.path.isdir(directory):
        # In that mode the global registry shows this process alone, and the files show them all.
        collectors.insert(0, MultiProcessCollector(None, directory))  # type: ignore[no-untyped-call]
    found: dict[tuple[str, str], Metric] = {}
    for collector in collectors:
        try:
            for metric in collector.collect():
                _text([metric])  # One that cannot be written must not take the scrape down.
                found.setdefault((metric.name, metric.type), copy(metric))
        except Exception as error:
            if faults is None:
                raise
            faults.report("registry_error", "One of the app's own collectors failed.", error)
    return found.values()


def _for_other_models(metric: Metric, family: Family) -> Metric:
    models = {dict(zip(*key, strict=True)).get("model_name") for key in family.series}
    metric.samples = [
        sample
        for sample in metric.samples
        if sample.labels.get("model_name") not in models and sample.name in family.sample_names()
    ]
    return metric


def _text(metrics: list[Metric]) -> str:
    return generate_latest(Metrics(metrics)).decode()


def _only(text: str, names: Collection[str]) -> str:
    """Keep the named samples, and the HELP and TYPE lines of their families."""
    kept: list[str] = []
    heading: list[str] = []
    for line in text.split("\n"):
        if line.startswith("# HELP"):
            heading = [line]
        elif line.startswith("#"):
            heading.append(line)
        elif line and line.partition("{")[0].partition(" ")[0] in names:
            kept += [*heading, line]
            heading = []
    return "".join(line + "\n" for line in kept)
