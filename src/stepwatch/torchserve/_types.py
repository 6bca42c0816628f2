"""The names that a handler imported from the `ts` package."""

import sys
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
        """Return it as `{"Name": name, "Value": value}`."""
        return {"Name": self.name, "Value": self.value}


class MetricTypes(Enum):
    """A counter adds, a gauge overwrites and a histogram observes."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"

    def __eq__(self, other: object) -> bool:
        """Each member equals TorchServe's, so either is a key of `context.metrics.cache`."""
        return isinstance(other, Enum) and (other.name, other.value) == (self.name, self.value)

    __hash__ = Enum.__hash__


class MetricsCacheKeyError(KeyError):
    """`get_metric` found no metric of that name and type."""


class MetricsCacheTypeError(TypeError):
    """A name, unit, type or list of dimensions is of the wrong type."""


class MetricsCacheValueError(ValueError):
    """`add_time` was given a unit that it does not take."""


class PredictionException(Exception):
    """Raise it in a handler to fail the whole batch, with this message and HTTP status."""

    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(message)
        self.message, self.error_code = message, error_code


def metrics_error(kind: type[Exception], message: str) -> Exception:
    """Return one of our errors, such that a handler that imports TorchServe's can catch it too."""
    theirs = getattr(sys.modules.get("ts.metrics.metric_cache_errors"), kind.__name__, None)
    if theirs is not None:
        kind = type(kind.__name__, (kind, theirs), {})
    return kind(message)
