"""The settings, from config.properties and the `TS_*` variables."""

import logging
import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ._inputs import read_file, require

_log = logging.getLogger("stepwatch")

_MODES = ("log", "prometheus", "legacy")
_METRICS_PORTS = {"http": 8082, "https": 8445}
_MAX_INTERVAL_SECONDS = 7 * 24 * 3600
_METRICS_VARIABLES = (
    "metrics_mode",
    "metrics_format",
    "metrics_config",
    "model_metrics_auto_detect",
    "enable_metrics_api",
    "metrics_address",
    "disable_system_metrics",
)
_METRICS_KEYS = (
    *_METRICS_VARIABLES,
    *("metric_time_interval", "system_metrics_cmd", "enable_envvars_config"),
)
_TLS_KEYS = ("certificate_file", "private_key_file")
_PROTECTING_KEYS = (
    "disable_token_authorization",
    "blacklist_env_vars",
    "limit_max_image_pixels",
    "default_response_timeout",
    "default_startup_timeout",
    "max_request_size",
    "max_response_size",
)
_SERVING_KEYS = ("inference_address", "job_queue_size", "decode_input_request", "service_envelope")
_CORS_KEYS = ("cors_allowed_origin", "cors_allowed_methods", "cors_allowed_headers")
# The keys that a variable can set. Its name is the key's, in capitals, after `TS_`.
_OVERRIDABLE = (*_METRICS_VARIABLES, *_TLS_KEYS, *_PROTECTING_KEYS, *_SERVING_KEYS, *_CORS_KEYS)
_KEYS = (*_OVERRIDABLE, *_METRICS_KEYS, "token_expiration_min", "models", "model_snapshot")
_SPELL_CHECKED = (*_METRICS_KEYS, *_PROTECTING_KEYS, *_CORS_KEYS)


@dataclass(frozen=True)
class _Value:
    text: str
    origin: str  # For messages: an option, a variable, or a file's line and key.

    def expanded(self) -> "_Value":
        """Replace each `$$NAME$$` by that variable."""

        def variable(found: re.Match[str]) -> str:
            if found[1] not in os.environ:
                raise ValueError(f"{self.origin} uses the variable {found[1]!r}. Set it.")
            return os.environ[found[1]]

        return _Value(re.sub(r"\$\$([^$]+)\$\$", variable, self.text).strip(), self.origin)


class ServerSettings:
    """The values of config.properties, with the variables and options that override them.

    Each value is checked only when it is asked for, so a bad one that is not needed does no harm.
    """

    def __init__(self, path: Path | None = None, **options: str | None) -> None:
        """`options` are given by key, and win over the variables and the file."""
        self.path = path
        self._values = _read(path) if path else {}
        variables_apply = path is None or self.flag("enable_envvars_config", False)
        for key in _OVERRIDABLE:
            variable = f"TS_{key.upper()}"
            text = os.environ.get(variable, "").strip()
            if (option := options.get(key)) is not None:
                self._values[key] = _Value(option, key.replace("metrics_mode", "mode"))
            elif text and variables_apply:
                self._values[key] = _Value(text, variable)
            elif text:
                _log.warning(
                    "%s is ignored, because %s does not set enable_envvars_config=true.",
                    variable,
                    path,
                )
        if old := self._values.get("metrics_format"):
            _log.warning(
                "%s is deprecated in favour of metrics_mode and TS_METRICS_MODE, where what it "
                "called prometheus is legacy.",
                old.origin,
            )
        if command := self._values.get("system_metrics_cmd"):
            _log.warning("%s is not run. The system metrics come from psutil.", command.origin)

    def _get(self, key: str) -> _Value | None:
        value = self._values.get(key)
        return value.expanded() if value else None

    def origin(self, key: str) -> str | None:
        """Return where a key was set, for a message, or None if it is not set."""
        value = self._values.get(key)
        return value.origin if value else None

    def text(self, key: str) -> str | None:
        """Return a key's value, or None if it is not set."""
        value = self._get(key)
        return value.text if value else None

    def flag(self, key: str, default: bool) -> bool:
        """Return a key's value as TorchServe reads it: only `true` is true."""
        if (value := self._get(key)) is None:
            return default
        if value.text.lower() not in ("true", "false"):
            _log.warning(
                "%s is %r, which counts as false. Write true or false.", value.origin, value.text
            )
        return value.text.lower() == "true"

    def pattern(self, key: str) -> re.Pattern[str] | None:
        """Return a key's value as a regular expression, or None if it is not set."""
        if (value := self._get(key)) is None:
            return None
        try:
            return re.compile(value.text)
        except re.error as error:
            raise ValueError(
                f"{value.origin} is {value.text!r}: {error}. Write a regular expression in "
                "Python's syntax that matches whole names, such as .*PASSWORD.*|AWS_.*"
            ) from None

    def is_https(self, key: str) -> bool:
        """Tell whether an address is `https`. A variable for its host or port need not be set."""
        if (value := self._values.get(key)) is None:
            return False
        scheme = _Value(value.text.partition(":")[0], value.origin).expanded()
        return scheme.text.lower().startswith("https")

    def mode(self) -> str:
        """Return `log`, `prometheus` or `legacy`."""
        if (value := self._get("metrics_mode")) is None:
            old = self._get("metrics_format")
            return "legacy" if old and old.text.lower() == "prometheus" else "log"
        mode = "".join(value.text.lower().split())
        if mode not in _MODES:
            raise ValueError(
                f"{value.origin} is {value.text!r}, an unknown mode. Use log, prometheus or legacy."
            )
        return mode

    def metrics_config(self) -> Path | None:
        """Return the path of metrics.yaml, or None for the built-in one."""
        value = self._get("metrics_config")
        return Path(value.text) if value else None

    def address(self) -> str:
        """Return `metrics_address`, with TorchServe's default for what it leaves out."""
        value = self._get("metrics_address")
        text = value.text.rstrip("/") if value else "http://127.0.0.1"
        portless = re.fullmatch(r"(?i)(https?)://([^:/]+|\[.+\])", text)
        return f"{text}:{_METRICS_PORTS[portless[1].lower()]}" if portless else text

    def tls_files(self) -> tuple[str, str] | None:
        """Return the certificate's file and the private key's, if the address is `https`."""
        if not self.is_https("metrics_address"):
            return None
        certificate, key = map(self.text, _TLS_KEYS)
        if not (certificate and key):
            raise ValueError(
                f"{self.origin('metrics_address')} is https, which needs certificate_file and "
                "private_key_file. Name both as PEM files, or use http. A Java keystore is not "
                "read."
            )
        return os.path.abspath(certificate), os.path.abspath(key)

    def interval_seconds(self) -> int:
        """Return the time between samples of the system metrics."""
        if (value := self._get("metric_time_interval")) is None:
            return 60
        seconds = int(value.text) if re.fullmatch(r"\+?[0-9]{1,9}", value.text) else 0
        if not 1 <= seconds <= _MAX_INTERVAL_SECONDS:
            raise ValueError(
                f"{value.origin} is {value.text!r}. Write whole seconds, from 1 to "
                f"{_MAX_INTERVAL_SECONDS}."
            )
        return seconds


def find_properties() -> Path | None:
    """Return the file that TS_CONFIG_FILE names, or else ./config.properties if it exists."""
    if named := os.environ.get("TS_CONFIG_FILE", "").strip():
        return Path(named)
    default = Path("config.properties")
    return default if default.exists() else None


def _read(path: Path) -> dict[str, _Value]:
    """Return the keys that we follow. An empty value leaves its key unset."""
    javaproperties, data = require("javaproperties"), read_file("config.properties", path)
    if b"\0" in data:
        raise ValueError(f"{path} is UTF-16, or not text. Save it as Latin-1 or ASCII.")
    # The parser fails on a broken \u escape, as in C:\users, even in a key that we ignore. So the
    # backslash of such an escape is dropped.
    data = re.sub(rb"(\\\\)|\\(?=u(?![0-9A-Fa-f]{4}))", rb"\1", data)
    values, line = {}, 1
    for element in javaproperties.parse(data):
        if isinstance(element, javaproperties.KeyValue):
            key, place = element.key.lower(), f"{path}, line {line}"
            if key in _KEYS:
                values[key] = _Value(element.value.strip(), f"{place}: {key}")
            elif key in ("ts_metrics", "model_metrics"):
                _log.warning("%s: this looks like metrics.yaml. Name it in metrics_config.", place)
            elif close := get_close_matches(key.removeprefix("ts_"), _SPELL_CHECKED, 1, 0.85):
                _log.warning("%s: %r is ignored. Did you mean %s?", place, element.key, close[0])
        line += len(re.findall(r"\r\n?|\n", element.source))
    return {key: value for key, value in values.items() if value.text}
