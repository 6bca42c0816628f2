"""The settings with which TorchServe protects a server. Each is honoured or refused."""

import logging
import os
import re

from ._settings import ServerSettings, find_properties

_log = logging.getLogger("stepwatch")

_TOKEN_VARIABLE = "TS_DISABLE_TOKEN_AUTHORIZATION"


def check_protections(settings: ServerSettings) -> list[re.Pattern[str]]:
    """Refuse what `handler_app` cannot protect, and return the patterns of `blacklist_env_vars`.

    An exporter that was made from options has read no config.properties. The file that TorchServe
    would have read is then checked too, so that passing an exporter turns off no protection.
    """
    sources = [settings]
    if settings.path is None and (path := find_properties()):
        sources.append(ServerSettings(path))
    for source in sources:
        _refuse_token_authorization(source)
        if source.is_https("inference_address"):
            raise ValueError(
                f"{source.origin('inference_address')} is https, but handler_app opens no port, "
                "so requests could travel unencrypted. Give the certificate and the key to your "
                "server (uvicorn --ssl-certfile --ssl-keyfile) or proxy, then remove this setting."
            )
    return [pattern for source in sources if (pattern := source.pattern("blacklist_env_vars"))]


def hide_variables(patterns: list[re.Pattern[str]]) -> None:
    """Remove the matching variables from the environment, which the handler shares with us."""
    for name in list(os.environ):
        if any(pattern.fullmatch(name) for pattern in patterns):
            del os.environ[name]


def _refuse_token_authorization(settings: ServerSettings) -> None:
    if settings.flag("disable_token_authorization", False):
        return
    way_forward = (
        "handler_app checks no tokens, so anyone who reaches its port can call the model. Check "
        "keys in a proxy or a middleware, then set disable_token_authorization=true."
    )
    origin = settings.origin("disable_token_authorization") or settings.origin(
        "token_expiration_min"
    )
    # Even where the file rules variables out, this one shows that the operator expects tokens.
    if os.environ.get(_TOKEN_VARIABLE, "").strip().lower() == "false":
        origin = origin or _TOKEN_VARIABLE
    if origin:
        raise ValueError(f"{origin} asks for token authorization. But {way_forward}")
    # TorchServe's default is to ask for tokens. But its command line can turn that off, and we
    # cannot see that command line, so a file that does not mention tokens is not refused.
    if settings.path:
        _log.warning("%s leaves token authorization on. But %s", settings.path, way_forward)
