"""Turns what a request says of itself into a bounded number of label sets."""

from typing import cast

from .._store import Cap, Limit, Store, Values
from .faults import Faults
from .records import Labels
from .schema import DEFAULT_VERSION, DimensionSchema, Model, checked_model

UNKNOWN: Model = ("unknown", DEFAULT_VERSION)
NO_MODEL: Model = ("", "")

STEP_LIMIT = Limit(("step",), 200)
ERROR_LIMIT = Limit(("error_type",), 50)
ROUTE_LIMIT = Limit(("route",), 500, spare=(("",), ("unmatched",)))


class Names:
    """The values of one label that have room."""

    def __init__(self, limit: Limit, store: Store, faults: Faults) -> None:
        self.known: set[str] = set()
        self._cap = Cap(limit)
        self._reason = f"{limit.labels[0]}_folded"
        self._store, self._faults = store, faults

    def admit(self, value: str) -> str:
        if value in self.known:
            return value
        with self._store.lock:
            (admitted,) = self._cap.admit((value,))
        self.known.add(admitted)
        if admitted != value:
            self._faults.count(self._reason)
        return admitted


class Labeler:
    def __init__(self, schema: DimensionSchema, store: Store, faults: Faults) -> None:
        self.model = checked_model(schema.model_name, schema.model_version)
        self.per_request = tuple(schema.per_request)
        self.unset: Values = ("",) * len(self.per_request)
        self.fixed = Labels({"hostname": schema.hostname, **schema.constant})
        self.names = ("model_name", "model_version", *self.fixed, *self.per_request)

        declared = {*cast("tuple[Model]", schema.models), self.model or UNKNOWN}
        declared |= {(name, DEFAULT_VERSION) for name, _ in declared}
        roomy = {*declared, UNKNOWN, NO_MODEL}
        spare = {*roomy, *((name,) for name, _ in declared - {UNKNOWN})}
        self.model_limit = Limit(self.names[:2], schema.max_label_sets, tuple(sorted(spare)))
        self.limit = Limit(
            (*self.names[:2], *self.per_request),
            schema.max_label_sets,
            tuple(sorted(spare | {(*model, *self.unset) for model in roomy})),
        )

        self.steps = Names(STEP_LIMIT, store, faults)
        self.errors = Names(ERROR_LIMIT, store, faults)
        self.routes = Names(ROUTE_LIMIT, store, faults)
        self.trusted = declared
        self._most_trusted = len(declared) + 2 * schema.max_label_sets
        self._cap = Cap(self.limit)
        self._sets: dict[Values, Labels] = {}
        self._store, self._faults = store, faults

    def labels(self, model: Model, extra: Values) -> Labels:
        """Return the label set of a model and per-request values, or the one they fold into."""
        key = model + extra
        try:
            return self._sets[key]
        except KeyError:
            pass
        with self._store.lock:
            admitted = self._cap.admit(key)
            if admitted not in self._sets:
                values = (*admitted[:2], *self.fixed.key, *admitted[2:])
                self._sets[admitted] = Labels(zip(self.names, values, strict=True))
        if admitted != key:
            self._faults.report(
                "label_set_folded",
                "There are more label sets than max_label_sets, so new ones count as _other.",
            )
        return self._sets[admitted]

    def is_settled(self, claimed: Model | None, labels: Labels) -> bool:
        """Tell whether every later request that says nothing else will get these labels too."""
        model = self.model or claimed or UNKNOWN
        trusted = model is UNKNOWN or model in self.trusted
        return trusted and labels is self._sets.get(model + self.unset)

    def from_client(self, claimed: Model, *, accepted: bool) -> Model | None:
        """Return as much of a client's model as is trusted. A 2xx reply has `accepted` it."""
        if claimed in self.trusted:
            return claimed
        name = claimed[0]
        if accepted:
            if len(self.trusted) < self._most_trusted:
                self.trusted.update([claimed, (name, DEFAULT_VERSION)])
            return claimed
        return (name, UNKNOWN[0]) if (name, DEFAULT_VERSION) in self.trusted else None
