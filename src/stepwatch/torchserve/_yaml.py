"""Reads metrics.yaml. It walks the YAML's nodes, because they know their place in the file."""

import logging
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ._catalog import BUILT_IN, MAX_DIMENSIONS, MAX_METRICS, Catalog, Declaration, is_scraped
from ._inputs import read_file, require

_log = logging.getLogger("stepwatch")

_SECTIONS = ("ts_metrics", "model_metrics", "dimensions", "mode")
_TYPES = ("counter", "gauge", "histogram")
_FIELDS = ("name", "unit", "dimensions")


class _NodeError(Exception):
    """A fault in the file. Its arguments are the YAML node and the cause."""


def load_catalog(path: Path, mode: str) -> Catalog:
    """Read a metrics.yaml. A bad one raises ValueError with the file, the place and the cause."""
    yaml, data = require("yaml"), read_file("metrics_config", path)
    try:
        root = yaml.compose(data, yaml.SafeLoader)
        if root is not None:
            catalog = _CatalogParser(mode).catalog(root)
            _warn_of_misspellings(path, catalog)
            return catalog
        mark, cause = None, "it is empty. Declare ts_metrics and model_metrics in it"
    except _NodeError as error:
        mark, cause = error.args[0].start_mark, error.args[1]
    except yaml.MarkedYAMLError as error:
        mark, cause = error.problem_mark, f"not valid YAML: {error.problem}"
        if error.context_mark:
            cause += f" ({error.context}, on line {error.context_mark.line + 1})"
    except yaml.reader.ReaderError as error:
        mark, cause = None, f"{error.reason} at offset {error.position}. Save it as UTF-8 text"
    except RecursionError:
        mark, cause = None, "it is nested too deeply. Its metrics lie five levels down"
    place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    raise ValueError(f"metrics_config: {path}{place}: {cause}.")


def _warn_of_misspellings(path: Path, catalog: Catalog) -> None:
    """Warn of each misspelled frontend metric, which would otherwise stay empty unnoticed."""
    missing = {name.lower(): name for name in BUILT_IN.frontend.keys() - catalog.frontend.keys()}
    for name in sorted(catalog.frontend.keys() - BUILT_IN.frontend.keys()):
        if close := get_close_matches(name.lower(), missing, 1, 0.85):
            _log.warning("%s: nothing emits %r. Did you mean %s?", path, name, missing[close[0]])


class _CatalogParser:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._names_in_use: set[str] = set()
        self._count = 0
        # Each map is read once, because nested YAML aliases can repeat it exponentially often.
        self._maps: dict[Any, dict[str, Any]] = {}

    def catalog(self, root: Any) -> Catalog:
        sections = self._map(root, _SECTIONS)
        frontend = {each.name: each for each in self._section(sections.get("ts_metrics"), False)}
        model = {each.name: each for each in self._section(sections.get("model_metrics"), True)}
        if not frontend and not model:
            raise _NodeError(root, "it declares nothing. Add ts_metrics or model_metrics")
        return Catalog(frontend, model)

    def _section(self, node: Any, of_model: bool) -> Iterator[Declaration]:
        for kind, entries in self._map(node, _TYPES).items():
            for entry in _list(entries, kind):
                self._count += 1
                if self._count > MAX_METRICS:
                    raise _NodeError(entry, f"there are more than {MAX_METRICS} metrics")
                declaration = self._declaration(entry, kind, of_model)
                if is_scraped(declaration.name, self._mode):
                    self._check_for_prometheus(entry, declaration)
                yield declaration

    def _check_for_prometheus(self, entry: Any, declaration: Declaration) -> None:
        if why := declaration.prometheus_problem(self._names_in_use):
            raise _NodeError(
                entry, f"Prometheus cannot take {declaration.name!r}: {why}. Rename it"
            )
        self._names_in_use |= declaration.sample_names

    def _declaration(self, entry: Any, kind: str, of_model: bool) -> Declaration:
        fields = self._map(entry, _FIELDS)
        for key in _FIELDS if of_model else _FIELDS[:2]:
            if key not in fields:
                raise _NodeError(entry, f"this metric has no {key}. Add the key")
        name, unit = _text(fields["name"], "name"), _text(fields["unit"], "unit")
        nodes = _list(fields.get("dimensions"), "dimensions")
        if len(nodes) > MAX_DIMENSIONS:
            raise _NodeError(entry, f"this metric has more than {MAX_DIMENSIONS} dimensions")
        labels = tuple(_text(each, "a dimension") for each in nodes)
        if of_model:
            if "Hostname" in labels:
                raise _NodeError(entry, "a model's metric gets Hostname anyway. Take it out")
            labels += ("Hostname",)
        elif not labels:
            labels = BUILT_IN.frontend[name].labels if name in BUILT_IN.frontend else ("Hostname",)
        return Declaration(name, kind, unit, labels)

    def _map(self, node: Any, keys: tuple[str, ...]) -> dict[str, Any]:
        if _is_null(node):
            return {}
        expected = ", ".join(keys)
        if node.id != "mapping":
            raise _NodeError(node, f"expected a map with the keys {expected}")
        if (node, keys) not in self._maps:
            own: dict[str, Any] = {}
            merged: dict[str, Any] = {}
            for key, value in node.value:
                text = _text(key, "a key")
                if text == "<<":
                    for part in value.value if value.id == "sequence" else [value]:
                        merged = self._map(part, keys) | merged
                elif text.lower() not in keys:
                    raise _NodeError(key, f"unknown key {text[:100]!r}. Use one of {expected}")
                elif text.lower() in own:
                    raise _NodeError(key, f"{text} is here twice. Join the two")
                else:
                    own[text.lower()] = value
            self._maps[node, keys] = merged | own
        return self._maps[node, keys]


def _is_null(node: Any) -> bool:
    return node is None or node.tag == "tag:yaml.org,2002:null"


def _list(node: Any, what: str) -> list[Any]:
    if _is_null(node):
        return []
    if node.id != "sequence":
        raise _NodeError(node, f"{what} must be a list. Use brackets, or a dash for each item")
    return list(node.value)


def _text(node: Any, what: str) -> str:
    """Return a scalar as it was written, so that `No` or `1.0` stays a name."""
    if node.id != "scalar" or _is_null(node) or not node.value.strip():
        raise _NodeError(node, f"{what} must be text, and not empty")
    return str(node.value).strip()
