"""The names that a handler imported from `ts.metrics`."""

from dataclasses import dataclass
from enum import Enum


@dataclass
class Dimension:
    """A label of one update."""

    name: str
    value: object

    def __str__(self) -> str:
        return f"{self.name}:{self.value}"

    def to_dict(self) -> dict[str, object]:
        return {"Name": self.name, "Value": self.value}


class MetricTypes(Enum):
    """A counter adds, a gauge overwrites and a histogram observes."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class MetricsCacheKeyError(KeyError):
    """`get_metric` found no metric of that name and type."""


class MetricsCacheTypeError(TypeError):
    """A name, unit, type or list of dimensions is of the wrong type."""


class MetricsCacheValueError(ValueError):
    """`add_time` was given a unit that it does not take."""
