"""The options that belong to one app, and not to its recorder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .._core.checks import as_tuple, check_flag, check_path


@dataclass(frozen=True, slots=True)
class AppOptions:
    request_id_header: bytes
    request_start_header: bytes | None
    server_timing: bool
    exclude: tuple[str, ...]


def resolve_app_options(
    *,
    request_id_header: str = "x-request-id",
    request_start_header: str | None = None,
    server_timing: bool = False,
    exclude: Iterable[str] = (),
) -> AppOptions:
    """Check the options, and raise an error that names a bad one."""
    return AppOptions(
        checked_header_name("request_id_header", request_id_header, "x-request-id"),
        None
        if request_start_header is None
        else checked_header_name("request_start_header", request_start_header, "x-request-start"),
        check_flag("server_timing", server_timing),
        tuple(check_path("exclude", path) for path in as_tuple("exclude", exclude)),
    )


def checked_header_name(option: str, name: object, example: str) -> bytes:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.-]+", name)):
        raise ValueError(f"{option} must be a name like {example!r}, not {name!r}.")
    return name.lower().encode()
