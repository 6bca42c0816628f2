"""One scrape: the families of every exporter and the app's own, with no name printed twice."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from enum import Enum, auto

from prometheus_client import REGISTRY
from prometheus_client.core import Metric, Sample
from prometheus_client.multiprocess import MultiProcessCollector

from .._core.faults import Faults
from .._core.metrics import RecorderMetrics
from . import protobuf
from .family import Family
from .formats import Format
from .source import ScrapeSource

# A quoted name is not matched, and need not be: it is printed as it was given.
_PRINTED_NAME = re.compile(r"^(?:# TYPE )?([\w:]+)", re.MULTILINE)


class Contents(Enum):
    """How much of prometheus-client's global registry a page shows beside our own metrics."""

    OURS_ONLY = auto()
    WITH_PROCESS_METRICS = auto()
    WITH_GLOBAL_REGISTRY = auto()


def our_families(
    metrics: RecorderMetrics | None,
    sources: Sequence[ScrapeSource],
    contents: Contents,
    *,
    exponential: bool = False,
) -> dict[str, Family]:
    """Return the sources' families by name, from one reading of the store.

    `metrics` is None for an exporter that has no recorder yet.
    """
    families: dict[str, Family] = {}
    if metrics is None:
        return families
    for source in sources:
        source.before_reading()
    totals = metrics.store.read(pages=exponential)
    taken: set[str] = set()
    for source in sources:
        process = () if contents is Contents.OURS_ONLY else source.process_families(totals)
        for family in (*source.families(totals), *process):
            if family.name in families:
                if family.replaces_others:
                    families[family.name] = family
            elif taken.isdisjoint(family.names()):
                families[family.name] = family
                taken |= family.names()
            elif family.series:
                _report_clash(metrics.faults, family.name)
    return families


def render(
    metrics: RecorderMetrics | None,
    sources: Sequence[ScrapeSource],
    format: Format,
    names: Collection[str],
    contents: Contents,
) -> bytes:
    """Return a scrape. With `names`, only the samples that have one of them."""
    ours = our_families(metrics, sources, contents, exponential=format.has_exponential_buckets)
    faults = metrics.faults if metrics else None
    taken = {name for family in ours.values() for name in family.names()}
    app_additions: dict[str, Metric] = {}
    app_families = []
    for metric, printed_names in _app_metrics(sources, format, contents, faults):
        name = metric.name + "_total" * (metric.type == "counter")
        if (created := _created_name(metric)) in taken:  # That sample goes, and not the metric.
            metric.samples = [sample for sample in metric.samples if sample.name != created]
            printed_names.discard(created)
        if taken.isdisjoint(printed_names):
            app_families.append(metric)
            taken |= printed_names
        elif name in ours and metric.type == ours[name].type:
            app_additions[name] = _for_other_models(metric, ours[name])
        # Some of our own families come back as `unknown` if the app has registered our exporter.
        elif faults and metric.samples and not (name in ours and metric.type == "unknown"):
            _report_clash(faults, name)
    if names:
        ours = {name: family for name, family in ours.items() if family.names() & {*names}}

    if format.is_protobuf:
        utf8 = format.has_utf8_names
        parts = [
            protobuf.our_family(family, app_additions.get(name), utf8_names=utf8)
            for name, family in ours.items()
        ]
        app_families = [each for each in app_families if _only_samples([copy(each)], names)]
        return b"".join([*parts, *(protobuf.app_family(m, utf8_names=utf8) for m in app_families)])

    if format.is_plain_text:
        text = "".join(
            family.text()
            + _sample_lines(format, app_additions.get(name))
            + family.exponential_text()
            for name, family in ours.items()
        )
        our_page = (_only_lines(text, names) if names else text).encode(errors="replace")
        return our_page + format.encode(_only_samples(app_families, names))

    shown = [family.metric(taken if format.is_openmetrics else ()) for family in ours.values()]
    for name, metric in zip(ours, shown, strict=True):
        metric.samples += app_additions[name].samples if name in app_additions else ()
    shown += app_families
    if format.is_openmetrics:
        for metric in shown:
            _leave_out_signed_sums(metric)
        shown = _without_created_clashes(shown)
    return format.encode(_only_samples(shown, names))


def _report_clash(faults: Faults, name: str) -> None:
    faults.report(
        "name_clash", f"The metric {name!r} is left out: another prints the same name. Rename it."
    )


def _app_metrics(
    sources: Sequence[ScrapeSource], format: Format, contents: Contents, faults: Faults | None
) -> Iterable[tuple[Metric, set[str]]]:
    """Return what the app keeps in prometheus-client's registries, with the names each prints."""
    collectors = [source.registry for source in sources if source.registry is not None]
    if contents is not Contents.WITH_GLOBAL_REGISTRY:
        collectors = [each for each in collectors if each is not REGISTRY]
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if REGISTRY in collectors and directory and os.path.isdir(directory):
        # In that mode the global registry shows this process alone, and the files show them all.
        collectors.insert(0, MultiProcessCollector(None, directory))  # type: ignore[no-untyped-call]
    found: dict[tuple[str, str], tuple[Metric, set[str]]] = {}
    for collector in collectors:
        try:
            for metric in collector.collect():
                if (key := (metric.name, metric.type)) not in found:
                    found[key] = copy(metric), _printed_names(metric, format)
        except Exception as error:
            if faults is None:
                raise
            faults.report("registry_error", "One of the app's own collectors failed.", error)
    return found.values()


def _printed_names(metric: Metric, format: Format) -> set[str]:
    """Return a metric's names, as given and as escaped. It raises if it cannot be written."""
    printed = _PRINTED_NAME.findall(format.encode([metric]).decode())
    return {*printed, *(sample.name for sample in metric.samples)}


def _for_other_models(metric: Metric, family: Family) -> Metric:
    """Cut the app's metric of one of our names down to the models that our family lacks."""
    models = {dict(zip(*key, strict=True)).get("model_name") for key in family.series}
    metric.samples = [
        sample
        for sample in metric.samples
        if sample.labels.get("model_name") not in models and sample.name in family.sample_names()
    ]
    return metric


def _leave_out_signed_sums(metric: Metric) -> None:
    """OpenMetrics allows no `_sum` that can fall, and no `_count` without a `_sum`."""
    if metric.type != "histogram":
        return

    def series(sample: Sample) -> frozenset[tuple[str, str]]:
        return frozenset(pair for pair in sample.labels.items() if pair[0] != "le")

    samples, totals = metric.samples, (f"{metric.name}_sum", f"{metric.name}_count")
    if signed := {series(s) for s in samples if s.value < 0 or s.labels.get("le", "")[:1] == "-"}:
        metric.samples = [s for s in samples if s.name not in totals or series(s) not in signed]


def _created_name(metric: Metric) -> str:
    """Return the name that a metric claims for its time of creation, or an empty one."""
    return f"{metric.name}_created" if metric.type in ("counter", "histogram", "summary") else ""


def _without_created_clashes(metrics: list[Metric]) -> list[Metric]:
    """OpenMetrics allows no family `a_created` beside a typed `a`, so that loses its type."""
    names = {metric.name for metric in metrics}
    result = []
    for metric in metrics:
        if _created_name(metric) not in names:
            result.append(metric)
            continue
        for name in dict.fromkeys(sample.name for sample in metric.samples):
            untyped = Metric(name, metric.documentation, "unknown")
            untyped.samples = [s._replace(exemplar=None) for s in metric.samples if s.name == name]
            result.append(untyped)
    return result


def _sample_lines(format: Format, metric: Metric | None) -> str:
    """Return a metric's text without its HELP and TYPE lines."""
    return format.encode([metric]).decode().split("\n", 2)[2] if metric else ""


def _only_samples(metrics: list[Metric], names: Collection[str]) -> list[Metric]:
    """Keep the samples that have one of these names, as given or with underscores for the rest."""
    if not names:
        return metrics
    for metric in metrics:
        metric.samples = [
            sample
            for sample in metric.samples
            if sample.name in names or re.sub(r"[^A-Za-z0-9_:]", "_", sample.name) in names
        ]
    return [metric for metric in metrics if metric.samples]


def _only_lines(text: str, names: Collection[str]) -> str:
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
