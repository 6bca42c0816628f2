"""The limits and the batching of `handler_app`, from its options and TorchServe's two files."""

import json
import logging
import re
from dataclasses import dataclass
from difflib import get_close_matches
from math import inf
from typing import Any

from ._context import Context
from ._protections import check_protections
from ._settings import ServerSettings

_log = logging.getLogger("stepwatch")

# Each of these changes how TorchServe calls a handler, which would answer wrongly without it.
_NOT_SUPPORTED = (
    "continuousBatching",
    "sequenceBatching",
    "asyncCommunication",
    "parallelType",
    "envelope",
)
_YAML_KEYS = (
    "batchSize",
    "maxBatchDelay",
    "jobQueueSize",
    "useJobTicket",
    "responseTimeout",
    "startupTimeout",
    "clientTimeoutInMills",
)


@dataclass(frozen=True)
class ServingOptions:
    """The options of `handler_app` that have the same names, and those that only the files set.

    Attributes:
        max_response_bytes: The size of the largest result, or of the largest chunk of a stream.
        max_queue_seconds: A request that has waited for longer is not run.
        decodes_input: Whether JSON and text reach the handler decoded, and not as bytes.
        hidden_variables: The names of the environment variables that the handler must not see.
    """

    batch_size: int
    max_batch_delay_ms: int
    job_queue_size: int
    max_request_bytes: int
    response_timeout_seconds: int
    startup_timeout_seconds: int
    max_response_bytes: float
    max_queue_seconds: float
    decodes_input: bool
    hidden_variables: list[re.Pattern[str]]


def resolve_serving_options(
    context: Context, settings: ServerSettings, **given: int | None
) -> ServingOptions:
    """Take each value from `given`, or else the model's YAML, or else config.properties."""
    yaml = context.model_yaml_config
    _check_archive(yaml, context.manifest["model"])
    if origin := settings.origin("service_envelope"):
        raise ValueError(f"{origin} is set, but handler_app has no envelopes.")
    entry = _entry_of_model(settings, context)

    def in_files(model_key: str = "", server_key: str = "") -> int:
        """Return the first value that is set, or 0. As in TorchServe, 0 leaves a key unset."""
        candidates = (
            (f"{model_key} in the model's YAML", yaml.get(model_key)),
            (f"config.properties: {model_key}", entry.get(model_key)),
            (str(settings.origin(server_key)), settings.text(server_key)),
        )
        numbers = (_whole_number(origin, value, 0) for origin, value in candidates if value)
        return next(filter(None, numbers), 0)

    def number(option: str, model_key: str, server_key: str, default: int, least: int = 1) -> int:
        if given[option] is not None:
            return _whole_number(option, given[option], least)
        return in_files(model_key, server_key) or default

    queue_size = number("job_queue_size", "jobQueueSize", "job_queue_size", 100)
    if yaml.get("useJobTicket") and given["job_queue_size"] is None:
        queue_size = 0  # With job tickets, TorchServe takes a request only while a worker is free.
    return ServingOptions(
        batch_size=number("batch_size", "batchSize", "", 1),
        max_batch_delay_ms=number("max_batch_delay_ms", "maxBatchDelay", "", 100, least=0),
        job_queue_size=queue_size,
        max_request_bytes=number("max_request_bytes", "", "max_request_size", 6_553_500),
        response_timeout_seconds=number(
            "response_timeout_seconds", "responseTimeout", "default_response_timeout", 120
        ),
        startup_timeout_seconds=number(
            "startup_timeout_seconds", "startupTimeout", "default_startup_timeout", 120
        ),
        max_response_bytes=in_files(server_key="max_response_size") or inf,
        max_queue_seconds=in_files("clientTimeoutInMills") / 1000 or inf,
        decodes_input=settings.flag("decode_input_request", True),
        hidden_variables=check_protections(settings),
    )


def _check_archive(yaml: dict[str, Any], manifest_model: dict[str, Any]) -> None:
    """Refuse what `handler_app` does not have, and warn of misspelled keys."""
    for key in _NOT_SUPPORTED:
        if yaml.get(key) or manifest_model.get(key):
            raise ValueError(f"model_dir: the archive sets {key}, which handler_app does not have.")
    unset = {key.lower(): key for key in _YAML_KEYS if key not in yaml}
    for key in yaml:
        if close := get_close_matches(str(key).lower(), unset, 1, 0.9):
            _log.warning(
                "%r in the model's YAML is ignored. Did you mean %s?", key, unset[close[0]]
            )


def _entry_of_model(settings: ServerSettings, context: Context) -> dict[str, Any]:
    """Return what `models` or `model_snapshot` has for the model's name and version."""
    key = "model_snapshot" if settings.origin("model_snapshot") else "models"
    version = str(context.manifest["model"].get("modelVersion", "1.0"))
    text = settings.text(key) or "{}"
    try:
        content = json.loads(text)
        models = content if key == "models" else content.get("models", {})
        return {**models.get(context.model_name, {}).get(version, {})}
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise ValueError(
            f"config.properties: {key} must be JSON that has each model as "
            f'"name": {{"1.0": {{"batchSize": 8}}}}: {error}.'
        ) from None


def _whole_number(origin: str, value: object, least: int) -> int:
    text = str(value).strip() if isinstance(value, int | str) else ""
    if not (text.isdecimal() and least <= int(text) < 2**31):
        shown = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
        raise ValueError(f"{origin} is {shown}. Write a whole number, from {least} to {2**31 - 1}.")
    return int(text)
