"""The labels that everything carries, and their limits."""

import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from .checks import RESERVED_LABELS, as_tuple, check_label_names

Model = tuple[str, str]  # name, version

DEFAULT_VERSION = "default"
MAX_VALUE_LENGTH = 200


def label_value(value: object) -> str:
    """Return any value as text of bounded length that can be written as UTF-8."""
    if isinstance(value, Enum):
        value = value.value
    return str(value)[:MAX_VALUE_LENGTH].encode(errors="replace").decode()


def named_model(name: object, version: object) -> Model | None:
    """Return the model that a running app names, if any. Values of any type will do."""
    if name is None or not (text := label_value(name)):
        return None
    return text, ("" if version is None else label_value(version)) or DEFAULT_VERSION


def checked_model(name: object, version: object) -> Model | None:
    """Return the model that a `model_name` and `model_version` pair of options names."""
    if name is None:
        if version is not None:
            raise ValueError("model_version needs model_name: both come from one source.")
        return None
    if not isinstance(name, str) or not name:
        raise ValueError(f"model_name must be a non-empty string, not {name!r}.")
    return named_model(name, version)


@dataclass(frozen=True, kw_only=True)
class DimensionSchema:
    """The labels of every metric and record.

    Args:
        model_name: The model that the app serves. Leave it out to take it from each request.
        model_version: Its version; `default` if left out.
        hostname: The machine's name, unless given.
        constant: Further labels with fixed values.
        per_request: Names of further labels that `set_labels` fills in.
        models: Names, or (name, version) pairs, that are trusted from a client at once, and that
            never count as `_other`.
        model_routes: The inference routes, in place of KServe's, TorchServe's and OpenAI's. Each is
            a template such as `/score/{model_name}/{model_version}`, which matches under any
            prefix, or a compiled pattern with groups of those names, which is searched for.
        max_label_sets: The most combinations of model and per-request labels. More fold into
            `_other`.
        max_series: The most combinations of those with a metric's own labels, such as `step`, in
            the whole server. In further ones, the metric's own labels fold into `_other`. By
            default 2,000, or 10 for each label set and declared model if that is more.
    """

    model_name: str | None = None
    model_version: str | int | None = None
    hostname: str | None = None
    constant: Mapping[str, str] = field(default_factory=dict)
    per_request: Iterable[str] = ()
    models: Iterable[str | tuple[str, str | int]] = ()
    model_routes: Iterable[str | re.Pattern[str]] | None = None
    max_label_sets: int = 200
    max_series: int | None = None

    def __post_init__(self) -> None:
        checked_model(self.model_name, self.model_version)
        if not isinstance(self.constant, Mapping):
            raise TypeError('constant must be a dict, such as {"region": "eu"}.')
        if isinstance(self.models, Mapping):
            raise TypeError('models must be a list, such as ["resnet", ("bert", "2")].')
        if type(self.max_label_sets) is not int or self.max_label_sets < 1:
            raise ValueError(f"max_label_sets must be 1 or more, not {self.max_label_sets!r}.")
        if self.max_series is not None and (
            type(self.max_series) is not int or self.max_series < 1
        ):
            raise ValueError(f"max_series must be 1 or more, not {self.max_series!r}.")
        normalized: dict[str, Any] = {
            "hostname": label_value(self.hostname or socket.gethostname()),
            "constant": {name: label_value(value) for name, value in self.constant.items()},
            "per_request": as_tuple("per_request", self.per_request),
            "models": tuple(map(_declared_model, as_tuple("models", self.models))),
        }
        if self.model_routes is not None:
            normalized["model_routes"] = tuple(
                map(_route_pattern, as_tuple("model_routes", self.model_routes))
            )
        check_label_names("constant", self.constant, RESERVED_LABELS)
        check_label_names(
            "per_request", normalized["per_request"], [*RESERVED_LABELS, *self.constant]
        )
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle that is loaded on another machine takes that machine's name."""
        is_default = self.hostname == label_value(socket.gethostname())
        return {**vars(self), "hostname": None if is_default else self.hostname}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, hostname=state["hostname"] or label_value(socket.gethostname()))


def _declared_model(model: Any) -> Model | None:
    name, version = model if isinstance(model, tuple | list) and len(model) == 2 else (model, None)
    if not isinstance(name, str) or not name:
        raise ValueError(f"models: {model!r} is neither a name nor a (name, version) pair.")
    return checked_model(name, version)


def _route_pattern(route: str | re.Pattern[str]) -> re.Pattern[str]:
    if isinstance(route, re.Pattern) and isinstance(route.pattern, str):
        if unknown := set(route.groupindex) - {"model_name", "model_version"}:
            raise ValueError(
                f"model_routes: call the group {unknown.pop()!r} in {route.pattern!r} "
                "model_name or model_version, or leave it unnamed."
            )
        return route
    if not isinstance(route, str) or not route.startswith("/") or re.search(r"[(\[\\*]", route):
        raise ValueError(
            f"model_routes: {route!r} is not a template such as '/score/{{model_name}}'. "
            "Pass a regular expression through re.compile()."
        )
    parts = re.split(r"\{(\w+)(?::\w+)?\}", route.rstrip("/"))
    if parts[1::2].count("model_name") > 1 or parts[1::2].count("model_version") > 1:
        raise ValueError(f"model_routes: {route!r} names the model twice. Rename one of the two.")
    limit = f"[^/]{{1,{MAX_VALUE_LENGTH + 1}}}"
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = (
        f"(?P<{name}>{limit})" if name in ("model_name", "model_version") else limit
        for name in parts[1::2]
    )
    return re.compile(("".join(parts) or r"\A") + r"/?\Z")
