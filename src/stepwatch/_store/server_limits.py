"""Applies each family's label limits to the whole server, and not just to each process."""

from collections.abc import Container

from .histograms import histogram_of
from .limits import Admissions, LabelLimiter, Limit, Values
from .removals import Removal
from .spec import Snapshot, Spec, dropped
from .totals import total

_Folds = dict[Values, Values]  # From a series' own label values to those that it counts under.
_ADMITTED, _FOLDS = "admitted", "folds:"


class ServerLimits:
    """Folds the series that are past a limit, during one reading of the workers' files.

    Counts must never move from one series to another, or Prometheus would count them twice. So a
    decision is made when a series is first read, and is kept in the merged file:

    - A combination that was admitted stays admitted, until it is removed.
    - A live worker's series that was folded stays folded, even if a removal frees room.

    Attributes:
        merged: The merged file's numbers, without the decisions.
        earlier_decisions: The decisions that the merged file had.
    """

    def __init__(self, merged: Snapshot) -> None:
        self.merged = {spec: series for spec, series in merged.items() if spec.kind != "index"}
        self.earlier_decisions = {spec: merged[spec] for spec in merged.keys() - self.merged}
        self._admissions = Admissions()
        self._earlier_folds: dict[tuple[str, Spec], _Folds] = {}  # by file and `_index_of_folds`
        self._folds: dict[tuple[str, Spec], _Folds] = {}  # by file and family
        for spec, series in self.earlier_decisions.items():
            if spec.group == _ADMITTED:
                self._admissions[spec.name, spec.labels] = set(series)
                continue
            size = len(spec.labels) // 2
            for key in series:
                self._earlier_folds.setdefault((key[-1], spec), {})[key[:size]] = key[size:-1]
        # Workers mostly have the same series, so each is checked against the limits only once.
        self._unfolded: dict[tuple[Spec, tuple[Limit, ...]], set[Values]] = {}

    @property
    def has_earlier_folds(self) -> bool:
        return bool(self._earlier_folds)

    def remove(self, removal: Removal) -> None:
        """Take a removal's series out of `merged`, and free their room. Call it before `apply`."""
        removal.take_from(self.merged)
        self._admissions.forget(removal.select)

    def apply(self, file: str, snapshot: Snapshot) -> Snapshot:
        """Return one process's numbers, with the series that are past a limit folded."""
        folds = {
            spec: self._decide(spec, series, self._folded_earlier(file, spec, series))
            for spec, series in snapshot.items()
            if spec.limits and spec.outlives_process
        }
        unfolded, folded = self._fold(file, snapshot, folds)
        return total([unfolded, *folded]) if folded else snapshot

    def folded_part(self, file: str, removed: Snapshot) -> Snapshot:
        """Return what must stay of a process's removed series, because `_other` has shown it."""
        folds = {spec: self._folded_earlier(file, spec, series) for spec, series in removed.items()}
        return total(self._fold(file, removed, folds)[1])

    def decisions(self, live_files: Container[str]) -> Snapshot:
        """Return the decisions to keep in the merged file."""
        decisions: Snapshot = {
            Spec(name, "index", labels=labels, group=_ADMITTED): {each: [] for each in admitted}
            for (name, labels), admitted in self._admissions.items()
            if admitted
        }
        for (file, spec), folds in self._folds.items():
            if file in live_files:
                series = decisions.setdefault(_index_of_folds(spec), {})
                series.update({(*old, *new, file): [] for old, new in folds.items()})
        return decisions

    def _folded_earlier(self, file: str, spec: Spec, series: Container[Values]) -> _Folds:
        earlier = self._earlier_folds and self._earlier_folds.get((file, _index_of_folds(spec)))
        return {old: new for old, new in earlier.items() if old in series} if earlier else {}

    def _decide(self, spec: Spec, series: dict[Values, list[float]], folds: _Folds) -> _Folds:
        """Add to `folds` the series that are past a limit, and return it."""
        # After a reload, processes may have different limits. Each is held to its own.
        unfolded = self._unfolded.setdefault((spec, spec.limits), set())
        limiter = LabelLimiter(
            spec.labels, *spec.limits, admissions=self._admissions, family=spec.name
        )
        for values in series:
            if values in unfolded or values in folds:
                continue
            if (folded := limiter.fold(values)) == values:
                unfolded.add(values)
            else:
                folds[values] = folded
        return folds

    def _fold(
        self, file: str, snapshot: Snapshot, folds: dict[Spec, _Folds]
    ) -> tuple[Snapshot, list[Snapshot]]:
        """Return the series that stay as they are, and the others under their new labels."""
        if not (count := sum(map(len, folds.values()))):
            return snapshot, []
        unfolded, folded = dict(snapshot), [dropped("merged_series_folded", count)]
        for spec, series in snapshot.items():
            # A histogram's pages go where its series go. They have one more label, the last.
            family = histogram_of(spec) if spec.kind == "pages" else spec
            if family_folds := folds.get(family):
                self._folds.setdefault((file, family), {}).update(family_folds)
                unfolded[spec], size = dict(series), len(family.labels)
                for key in series:
                    if new := family_folds.get(key[:size]):
                        folded.append({spec: {new + key[size:]: unfolded[spec].pop(key)}})
        return unfolded, folded


def _index_of_folds(spec: Spec) -> Spec:
    """Return the family whose series say which of a file's series were folded, and into what."""
    labels = [f"{side}_{label}" for side in ("from", "to") for label in spec.labels]
    group = f"{_FOLDS}{spec.kind}:{spec.width}:{spec.group}"
    return Spec(spec.name, "index", "", (*labels, "file"), spec.bounds, group=group)
