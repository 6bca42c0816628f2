"""Turns what requests say about themselves into a bounded number of label sets."""

from dataclasses import replace
from typing import cast

from .._store import LabelLimiter, Limit, Removal, Store, Values
from . import catalog
from .faults import Faults
from .records import Labels
from .schema import DEFAULT_VERSION, DimensionSchema, Model, checked_model

UNKNOWN_MODEL: Model = ("unknown", DEFAULT_VERSION)
NO_MODEL: Model = ("", "")
"""The model labels of a request that is no inference request, such as a health check."""

_UNKNOWN_VERSION = "unknown"

UNMATCHED_ROUTE = "unmatched"

_VALUE_LIMITS = {
    "step": Limit(("step",), 200, reserved=(("",),), name="step"),
    "pool": Limit(("pool",), 100, reserved=(("",), ("anyio",), ("asyncio",)), name="pool"),
    "error_type": Limit(("error_type",), 50, name="error_type"),
    "route": Limit(("route",), 500, reserved=(("",), (UNMATCHED_ROUTE,)), name="route"),
}
# KServe's histograms are worked out from these steps, and would lose counts if they were folded.
_STEPS_WITH_ROOM = tuple((name,) for name in ("", *catalog.KSERVE_STEPS))
_MIN_DEFAULT_SERIES = 2000
_DEFAULT_SERIES_PER_LABEL_SET = 10


class LimitedValues(dict[str, str]):
    """Maps a label's value to itself, or to `_other` once the label has too many values."""

    def __init__(self, label: str, store: Store, faults: Faults) -> None:
        self._limiter = LabelLimiter((label,), _VALUE_LIMITS[label])
        self._drop_reason = f"{label}_folded"
        self._store, self._faults = store, faults

    def __missing__(self, value: str) -> str:
        with self._store.lock:
            (admitted,) = self._limiter.fold((value,))
        if admitted == value:
            self[value] = value
        else:
            self._faults.count(self._drop_reason)
        return admitted


class Labeler:
    """Applies one schema.

    Attributes:
        names: The names of the labels that every record has, in order.
        host_labels: Those of them whose values never change.
        model: The schema's own model, if it has one.
        no_values: The values of the per-request labels before `set_labels` is called.
        max_series: The schema's, or its default.
        trusted_models: The models that a client may name without making a new series.
    """

    def __init__(self, schema: DimensionSchema, store: Store, faults: Faults) -> None:
        self.model = checked_model(schema.model_name, schema.model_version)
        self.per_request = tuple(schema.per_request)
        self.no_values: Values = ("",) * len(self.per_request)
        self.host_labels = Labels({"hostname": schema.hostname, **schema.constant})
        self.names = ("model_name", "model_version", *self.host_labels, *self.per_request)

        # These models are never folded. Nor is a declared model's name, whatever its version.
        declared = {*cast("tuple[Model, ...]", schema.models), self.model or UNKNOWN_MODEL}
        declared |= {(name, DEFAULT_VERSION) for name, _ in declared}
        reserved_models = {*declared, UNKNOWN_MODEL, NO_MODEL}
        reserved = {*reserved_models, *((name,) for name, _ in declared - {UNKNOWN_MODEL})}
        self.model_limit = Limit(self.names[:2], schema.max_label_sets, tuple(sorted(reserved)))
        self.label_set_limit = Limit(
            (*self.names[:2], *self.per_request),
            schema.max_label_sets,
            tuple(sorted(reserved | {(*model, *self.no_values) for model in reserved_models})),
            name="label_sets",
        )
        label_sets = schema.max_label_sets + len(tuple(schema.models))
        self.max_series = schema.max_series or max(
            _MIN_DEFAULT_SERIES, _DEFAULT_SERIES_PER_LABEL_SET * label_sets
        )

        self.step_names = LimitedValues("step", store, faults)
        self.error_types = LimitedValues("error_type", store, faults)
        self.routes = LimitedValues("route", store, faults)
        self._declared, self.trusted_models = declared, set(declared)
        self._max_trusted_models = len(declared) + 2 * schema.max_label_sets
        self._limiter = LabelLimiter(self.label_set_limit.labels, self.label_set_limit)
        self._label_sets: dict[Values, Labels] = {}
        self._store, self._faults = store, faults
        store.on_removal.append(self._forget)

    def limits_of(self, metric: catalog.MetricDefinition) -> tuple[Limit, ...]:
        """Return the limits on one of the catalog's metrics: on each label, and then on series."""
        own = metric.labels
        on_values = tuple(_VALUE_LIMITS[label] for label in own if label in _VALUE_LIMITS)
        if not metric.per_model:
            return (*on_values, self.series_limit(own, kept=())) if on_values else ()
        on_series = []
        if "step" in own:
            # A step's share of the time is worked out from several metrics, so they fold the same
            # steps. A cause can name another model's step, which must not use up their room.
            name = "" if metric is catalog.CAUSE_TIME else "steps"
            limit = self.series_limit(("step",), self.names)
            on_series.append(replace(limit, reserved=_STEPS_WITH_ROOM, name=name))
        # `cause` and `outcome` have few values, and verdicts and error rates depend on them.
        kept = tuple(label for label in own if label in ("step", "cause", "outcome"))
        if folded := tuple(label for label in own if label not in kept):
            on_series.append(self.series_limit(folded, self.names + kept))
        return self.label_set_limit, *on_values, *on_series

    def series_limit(self, folded: Values, kept: Values) -> Limit:
        """Return `max_series` as a limit on a metric that has these two kinds of label."""
        return Limit(folded, self.max_series, kept=kept)

    def labels(self, model: Model, per_request_values: Values) -> Labels:
        """Return the label set of a model and per-request values, or the one they fold into."""
        key = model + per_request_values
        try:
            return self._label_sets[key]
        except KeyError:
            pass
        with self._store.lock:
            admitted = self._limiter.fold(key)
            if admitted != key and self._store.catch_up_on_removals():
                admitted = self._limiter.fold(key)
            if (labels := self._label_sets.get(admitted)) is None:
                values = (*admitted[:2], *self.host_labels.key, *admitted[2:])
                labels = self._label_sets[admitted] = Labels(zip(self.names, values, strict=True))
        if admitted != key:
            self._faults.report(
                "label_set_folded",
                "There are more label sets than max_label_sets, so new ones count as _other.",
            )
        return labels

    def remove(self, model: Model) -> None:
        """Remove a model's series from the whole server, and those that have only its name."""
        name, version = model
        ours = {"model_name": [name], "model_version": [version, _UNKNOWN_VERSION]}
        self._store.remove(ours, {"ModelName": [name]})  # The second is TorchServe's dimension.

    def _forget(self, removal: Removal) -> None:
        """Free a removed model's room, and stop trusting the clients that name it."""
        self._limiter.forget(removal.select)
        for key in removal.select(self.label_set_limit.labels, list(self._label_sets)):
            del self._label_sets[key]
        trusted = self.trusted_models
        removed = removal.select(self.model_limit.labels, trusted.copy())
        # `trust` adds a name's default version along with any other version. So the default
        # version is distrusted when the name's last version is removed.
        others = {model for model in trusted - removed if model[1] != DEFAULT_VERSION}
        names_in_use = {each[0] for each in (*others, *self._label_sets)}
        removed |= {(name, DEFAULT_VERSION) for name, _ in removed if name not in names_in_use}
        trusted.difference_update(removed - self._declared)

    def trust(self, model: Model) -> None:
        """Trust a client's model from now on, because the app has answered it with a 2xx reply."""
        if len(self.trusted_models) < self._max_trusted_models:
            self.trusted_models.update([model, (model[0], DEFAULT_VERSION)])

    def trusted_part(self, model: Model) -> Model | None:
        """For a version that is not trusted of a name that is, return `(name, "unknown")`."""
        name = model[0]
        return (name, _UNKNOWN_VERSION) if (name, DEFAULT_VERSION) in self.trusted_models else None
