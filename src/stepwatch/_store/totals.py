"""The arithmetic of adding processes up, such that no total ever falls.

Prometheus takes any fall, even in the last digit, for a restart. Plain float addition depends on
its order, and merging changes the order. So totals are exact sums rounded once, and what is merged
is rounded up.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from math import fsum, inf, nextafter

from .histograms import histogram_of
from .limits import LabelLimiter, Limit, Values
from .spec import Snapshot, Spec, dropped

_Sum = Callable[[Sequence[float]], float]
_Moves = dict[Values, Values]
_FOLDS = "folds:"


def total(snapshots: Iterable[Snapshot]) -> Snapshot:
    """Add processes up, as each family's kind asks."""
    return _combine(snapshots, fsum)


def merge(snapshots: Iterable[Snapshot]) -> Snapshot:
    """Add dead processes up, for storing."""
    return _combine(snapshots, _sum_rounded_up)


def without_live_gauges(snapshot: Snapshot) -> Snapshot:
    """Return the part of a process's numbers that outlives it."""
    return {spec: series for spec, series in snapshot.items() if spec.outlives_process}


class ServerLimits:
    """Applies each family's label limits to the whole server, and not just to each process.

    A series that one scrape showed under its own labels must never move to `_other`: Prometheus
    would count it a second time there. So the choice is made when a series is first read, and is
    recorded by adding an empty series to `merged`, where the order decides who came first.

    Nor may counts leave `_other` when a removal frees room. So what each live worker has had
    folded is recorded too, by `folds`.
    """

    def __init__(self, merged: Snapshot) -> None:
        self.merged = {spec: series for spec, series in merged.items() if not _is_folds(spec)}
        self.known_folds = {spec: series for spec, series in merged.items() if _is_folds(spec)}
        self.changed = False
        self._moves: dict[tuple[str, Spec], _Moves] = {}  # by file and family
        self._known_moves: dict[tuple[str, Spec], _Moves] = {}  # by file and family of folds
        for spec, series in self.known_folds.items():
            size = len(spec.labels) // 2
            for key in series:
                self._known_moves.setdefault((key[-1], spec), {})[key[:size]] = key[size:-1]
        self._limiters: dict[Spec, tuple[tuple[Limit, ...], LabelLimiter, set[Values]]] = {}

    def apply(self, file: str, snapshot: Snapshot) -> Snapshot:
        """Return one process's numbers, with the series that are past a limit folded."""
        moves = {
            spec: self._decide(spec, series, self._known(file, spec, series))
            for spec, series in snapshot.items()
            if spec.limits and spec.outlives_process
        }
        within, folded = self._fold(file, snapshot, moves)
        return total([within, *folded]) if folded else snapshot

    def folded_part(self, file: str, removed: Snapshot) -> Snapshot:
        """Return what must stay of a process's removed series, because `_other` has shown it."""
        moves = {spec: self._known(file, spec, series) for spec, series in removed.items()}
        return total(self._fold(file, removed, moves)[1])

    def folds(self, files: Container[str]) -> Snapshot:
        """Return the record of what has been folded in these files, to be kept with `merged`."""
        record: Snapshot = {}
        for (file, spec), moves in self._moves.items():
            if file in files:
                series = record.setdefault(_folds_of(spec), {})
                series.update({(*old, *new, file): [] for old, new in moves.items()})
        return record

    def _known(self, file: str, spec: Spec, series: Container[Values]) -> _Moves:
        known = self._known_moves and self._known_moves.get((file, _folds_of(spec)))
        return {old: new for old, new in known.items() if old in series} if known else {}

    def _fold(
        self, file: str, snapshot: Snapshot, moves: dict[Spec, _Moves]
    ) -> tuple[Snapshot, list[Snapshot]]:
        """Return the series that stay as they are, and the others under their new labels."""
        if not (count := sum(map(len, moves.values()))):
            return snapshot, []
        within, folded = dict(snapshot), [dropped("merged_series_folded", count)]
        for spec, series in snapshot.items():
            row = histogram_of(spec) if spec.kind == "pages" else spec
            if row_moves := moves.get(row):
                self._moves.setdefault((file, row), {}).update(row_moves)
                within[spec], size = dict(series), len(row.labels)
                for key in series:
                    if new := row_moves.get(key[:size]):
                        folded.append({spec: {new + key[size:]: within[spec].pop(key)}})
        return within, folded

    def _decide(self, spec: Spec, series: dict[Values, list[float]], moves: _Moves) -> _Moves:
        """Add to `moves` the label values that are past a limit, and what each folds into."""
        recorded = self.merged.setdefault(spec, {})
        # After a reload, processes may have different limits. Each is held to its own.
        if spec not in self._limiters or self._limiters[spec][0] != spec.limits:
            limiter = LabelLimiter(spec.labels, *spec.limits)
            allowed = {values for values in recorded if limiter.fold(values) == values}
            self._limiters[spec] = spec.limits, limiter, allowed
        _, limiter, allowed = self._limiters[spec]
        used = limiter.used
        for values in series:
            if values in allowed or values in moves:
                continue
            if (folded := limiter.fold(values)) == values:
                allowed.add(values)
            else:
                moves[values] = folded
            if limiter.used > used:
                recorded[folded] = [0.0] * spec.cells if spec.is_cumulative else series[values]
                self.changed, used = True, limiter.used
        return moves


def _folds_of(spec: Spec) -> Spec:
    """Return the family whose series say which of a file's series were folded, and into what."""
    labels = [f"{side}_{label}" for side in ("from", "to") for label in spec.labels]
    group = f"{_FOLDS}{spec.kind}:{spec.width}:{spec.exponential}:{spec.group}"
    return Spec(spec.name, "index", "", (*labels, "file"), spec.bounds, group=group)


def _is_folds(spec: Spec) -> bool:
    return spec.group.startswith(_FOLDS)


def _combine(snapshots: Iterable[Snapshot], add: _Sum) -> Snapshot:
    families: dict[Spec, dict[Values, list[list[float]]]] = {}
    for snapshot in snapshots:
        for spec, series in snapshot.items():
            family = families.setdefault(spec, {})
            for values, cells in series.items():
                family.setdefault(values, []).append(cells)

    def combine(spec: Spec, family: dict[Values, list[list[float]]]) -> dict[Values, list[float]]:
        if spec.kind in ("max", "latest"):
            # The first cell of a `latest` gauge is its time, so the largest row is the newest.
            return {values: max(rows) for values, rows in family.items()}
        if spec.kind == "earliest":
            return {
                values: min(filter(any, rows), default=rows[0]) for values, rows in family.items()
            }
        add_cells = fsum if spec.kind == "pages" else add  # Whole numbers need no rounding.
        return {
            values: rows[0] if len(rows) == 1 else list(map(add_cells, zip(*rows, strict=True)))
            for values, rows in family.items()
        }

    return {spec: combine(spec, family) for spec, family in families.items()}


def _sum_rounded_up(numbers: Sequence[float]) -> float:
    rounded = fsum(numbers)
    return nextafter(rounded, inf) if fsum([*numbers, -rounded]) > 0 else rounded
