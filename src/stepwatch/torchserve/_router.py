"""Sends each metric to a log or to the scrape, and auto-detects or drops undeclared ones."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .._core.metrics import RecorderMetrics
from .._core.warnings import warn
from .._scrape.family import Family
from .._scrape.stored import families_from
from .._store import LARGEST, Totals, Values
from ._catalog import MAX_DIMENSIONS, MAX_METRICS, STEP_PREFIX, Catalog, Declaration, is_scraped
from ._formats import TorchServeFamily
from ._logs import LogFile
from ._writers import GROUP, LogWriter, MetricWriter, StoreWriter, report_bad_value

_MAX_WARNINGS = 200


class Update(NamedTuple):
    """One value for a model's metric.

    Attributes:
        declaration: The metric as this call describes it. It is used if the metric is undeclared.
        values: The value of each dimension but the host.
        ids: The ids of the requests that the value is about.
    """

    when: float
    declaration: Declaration
    value: float
    values: Values
    ids: Values


class Router:
    """Holds a writer for each metric.

    Attributes:
        frontend, model: The writers of the server's metrics and of the handlers', by name.
    """

    def __init__(
        self,
        metrics: RecorderMetrics,
        catalog: Catalog,
        mode: str,
        auto_detect: bool,
        log_dir: Path,
        max_archives: int | None,
    ) -> None:
        self._metrics = metrics
        self._mode, self._auto_detect = mode, auto_detect
        self._all_steps = catalog.all_steps
        self._ts_log = LogFile(log_dir / "ts_metrics.log", metrics.faults, max_archives)
        self._model_log = LogFile(log_dir / "model_metrics.log", metrics.faults, max_archives)
        self.files = self._ts_log, self._model_log
        self._names_in_use: set[str] = set()
        self._warned: set[str] = set()
        self.frontend = {name: self._frontend(each) for name, each in catalog.frontend.items()}
        self.model = {name: self._model(each) for name, each in catalog.model.items()}
        writers = *self.frontend.values(), *self.model.values()
        self._declared = [each.spec for each in writers if isinstance(each, StoreWriter)]

    def _frontend(self, declaration: Declaration) -> MetricWriter:
        if not is_scraped(declaration.name, self._mode):
            return LogWriter(declaration, self._metrics, self._ts_log)
        if self._mode == "legacy":
            declaration = replace(declaration, type="counter")
        return self._in_store(declaration)

    def _model(self, declaration: Declaration) -> MetricWriter:
        if self._mode == "prometheus":
            return self._in_store(declaration)
        return LogWriter(declaration, self._metrics, self._model_log)

    def _in_store(self, declaration: Declaration) -> MetricWriter:
        self._names_in_use |= declaration.sample_names
        return StoreWriter(declaration, self._metrics)

    def update(self, update: Update) -> None:
        """Write an update of a model's metric, or drop and count it."""
        when, declaration, value, values, ids = update
        if not abs(value) < LARGEST or (value < 0 and declaration.type == "counter"):
            report_bad_value(self._metrics, declaration.name)
        elif writer := self.model.get(declaration.name) or self._detect(update):
            writer.update(when, value, values, ids)

    def _detect(self, update: Update) -> MetricWriter | None:
        """Declare a metric from its first use, if that is allowed, and return its writer."""
        declaration, name = update.declaration, update.declaration.name
        if not (self._auto_detect or (self._all_steps and name.startswith(STEP_PREFIX))):
            fix = (
                "it is not declared. Add it to model_metrics in the file that metrics_config "
                "names, or set model_metrics_auto_detect=true (auto_detect=True)"
            )
            self._drop("undeclared_metric", name, fix)
            return None
        if len(update.values) != len(declaration.labels) - 1:
            self._drop("wrong_dimensions", name, "it needs one value for each dimension name")
            return None
        with self._metrics.store.lock:
            if name not in self.model and not (why := self._reason_to_refuse(declaration)):
                self.model[name] = self._model(declaration)
        if name not in self.model:
            self._drop("bad_metric", name, str(why))
        return self.model.get(name)

    def _reason_to_refuse(self, declaration: Declaration) -> str | None:
        if len(self.model) >= MAX_METRICS:
            return f"there are already {MAX_METRICS} metrics. Move what varies into a dimension"
        if len(declaration.labels) - 1 > MAX_DIMENSIONS:
            return f"it has more than {MAX_DIMENSIONS} dimensions"
        if not re.fullmatch(r"[A-Za-z0-9_ ]+", declaration.name):
            return "its name may hold only letters, digits and underscores. Rename it"
        if self._mode == "prometheus" and (
            why := declaration.prometheus_problem(self._names_in_use)
        ):
            return f"{why}. Rename it"
        return None

    def _drop(self, reason: str, name: str, why: str) -> None:
        self._metrics.faults.count(reason)
        if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            warn(f"The metric {name!r} is dropped, because {why}.")

    def families(self, totals: Totals) -> Iterable[Family]:
        """Return the declared families, and those that any worker has detected."""
        declared = {spec.name for spec in self._declared}
        stored = [
            spec
            for spec in totals
            if spec.group == GROUP and (spec.name in declared or self._mode == "prometheus")
        ]
        faults = self._metrics.faults
        return families_from(totals, self._declared, stored, faults, TorchServeFamily).values()
