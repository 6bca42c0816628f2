"""Series that a scrape shows at zero before their first event, which `rate()` would not see.

They are added when a scrape is made, so they are not stored and count towards no limit.
"""

from .._core.labels import UNKNOWN_MODEL
from .._core.metrics import RecorderMetrics
from .._scrape.family import Family
from .._store import OTHER, Values


def declared_models(metrics: RecorderMetrics) -> list[Values]:
    """Return the name, version and host of each model that the schema declares."""
    models = {metrics.labeler.model, *metrics.schema.models} - {None, UNKNOWN_MODEL}
    return sorted((*model, str(metrics.schema.hostname)) for model in models if model)


def add_zero(family: Family, names: Values, values: Values) -> None:
    cells = len(family.bounds) + 2 if family.type == "histogram" else 1
    family.series.setdefault((names, values), [0.0] * cells)


def add_errors(requests: Family) -> None:
    """Give each route on which a model has succeeded the series that an exception would go to."""
    for names, (*labels, status, outcome) in list(requests.series):
        if outcome == "ok" and labels[0]:
            error_status = status if status in ("", OTHER) else "500"
            add_zero(requests, names, (*labels, error_status, "error"))


def add_app_counters(families: dict[str, Family], metrics: RecorderMetrics) -> None:
    """Start those of the app's counters whose labels the schema fixes."""
    if (model := metrics.labeler.model) is None:
        return
    values = *model, *metrics.labeler.host_labels.key
    for spec in metrics.store.specs():
        if (spec.group, spec.kind, len(spec.labels)) == ("app", "counter", len(values)):
            family = families.setdefault(spec.name, Family.of(spec))
            if family.type == "counter":
                add_zero(family, spec.labels, values)
