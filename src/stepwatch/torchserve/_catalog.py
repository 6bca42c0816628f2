"""The declarations of metrics: the built-in ones, and the rules for their Prometheus names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .._store import Values

MAX_METRICS = 2000
MAX_DIMENSIONS = 32

TS_COUNTERS = (
    "ts_inference_requests_total",
    "ts_inference_latency_microseconds",
    "ts_queue_latency_microseconds",
)
# In the order of TorchServe's log.
HOST_UNITS = {
    "CPUUtilization": "Percent",
    "DiskAvailable": "Gigabytes",
    "DiskUsage": "Gigabytes",
    "DiskUtilization": "Percent",
    "MemoryAvailable": "Megabytes",
    "MemoryUsed": "Megabytes",
    "MemoryUtilization": "Percent",
}
GPU_UNITS = {
    "GPUMemoryUtilization": "Percent",
    "GPUMemoryUsed": "Megabytes",
    "GPUUtilization": "Percent",
}
MODEL_DIMENSIONS = ("ModelName", "Level")
STEP_PREFIX = "ts_handler_"


def is_scraped(name: str, mode: str) -> bool:
    """Tell whether a frontend metric goes to the endpoint. If not, it goes to a log."""
    return mode == "prometheus" or (mode == "legacy" and name in TS_COUNTERS)


@dataclass(frozen=True)
class Declaration:
    """One metric, as an entry of metrics.yaml describes it."""

    name: str
    type: str
    unit: str
    labels: Values
    """The dimensions' names. The last is always the host's."""

    @property
    def sample_names(self) -> set[str]:
        """The names of its samples in a scrape."""
        suffixes = ("", "_bucket", "_count", "_sum") if self.type == "histogram" else ("",)
        return {self.name + suffix for suffix in suffixes}

    def prometheus_problem(self, names_in_use: set[str]) -> str | None:
        """Return why it cannot join a scrape that has these sample names, or None if it can."""
        if not re.fullmatch(r"[A-Za-z_:][A-Za-z0-9_:]*", self.name):
            return "its name may hold only letters, digits and underscores, and no digit first"
        if self.name.startswith("stepwatch_") or not names_in_use.isdisjoint(self.sample_names):
            return "another metric has its name"
        for label in self.labels:
            if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", label):
                return f"the dimension {label!r} is not a valid label name"
            if self.labels.count(label) > 1 or (label, self.type) == ("le", "histogram"):
                return f"the dimension {label!r} would appear twice"
        return None


@dataclass(frozen=True)
class Catalog:
    """The declared metrics by name: the server's (TorchServe's "frontend") and the handlers'."""

    frontend: dict[str, Declaration]
    model: dict[str, Declaration]
    all_steps: bool = False
    """Whether each step's metric counts as declared."""


def _by_name(*groups: Iterable[Declaration]) -> dict[str, Declaration]:
    return {each.name: each for group in groups for each in group}


_HOST = ("Level", "Hostname")

BUILT_IN = Catalog(
    frontend=_by_name(
        (
            Declaration(name, "counter", unit, ("model_name", "model_version", "hostname"))
            for name, unit in zip(TS_COUNTERS, ("Count", *["Microseconds"] * 2), strict=True)
        ),
        (Declaration(f"Requests{digit}XX", "counter", "Count", _HOST) for digit in "245"),
        [
            Declaration("QueueTime", "gauge", "Milliseconds", _HOST),
            Declaration("WorkerThreadTime", "gauge", "Milliseconds", _HOST),
            Declaration("WorkerLoadTime", "gauge", "Milliseconds", ("WorkerName", *_HOST)),
        ],
        (Declaration(name, "gauge", unit, _HOST) for name, unit in HOST_UNITS.items()),
        (
            Declaration(name, "gauge", unit, ("Level", "DeviceId", "Hostname"))
            for name, unit in GPU_UNITS.items()
        ),
    ),
    model=_by_name(
        Declaration(name, "gauge", "ms", (*MODEL_DIMENSIONS, "Hostname"))
        for name in ("HandlerTime", "PredictionTime")
    ),
    all_steps=True,
)
