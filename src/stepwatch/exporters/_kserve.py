"""KServe's four steps."""

from functools import lru_cache

from .._core.catalog import KSERVE_STEPS

# In the order of KServe's log line, with its HELP texts.
HELP = {
    "preprocess": "pre-process request latency",
    "explain": "explain request latency",
    "predict": "predict request latency",
    "postprocess": "post-process request latency",
}


@lru_cache(maxsize=1024)
def is_inside_its_kind(name: str, parents: tuple[str, ...]) -> bool:
    """Tell whether a step's time is already part of an outer step with the same KServe name."""
    kind = KSERVE_STEPS.get(name)
    return kind is not None and any(KSERVE_STEPS.get(parent) == kind for parent in parents)
