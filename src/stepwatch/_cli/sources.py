"""Lines from files, standard input and URLs."""

import gzip
import io
import os
import sys
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from .text import Refusal

MAX_LINE = 1 << 20  # characters
MAX_REPLY = 128 << 20  # bytes, before and after decompression


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def file_lines(
    path: str, warnings: list[str], progress: Callable[[int, float | None], None]
) -> Iterator[str | None]:
    """Yield a file's lines, and now and then tell their count and the part of the file done."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            for count, line in enumerate(_lines(file)):
                if not count % 8192:
                    progress(count, file.tell() / size if size else None)
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        warnings.append(
            f"{path} is a gzip file that is cut short or damaged; it was read that far."
        )
    except OSError as error:
        hint = " A URL starts with http:// or https://." if ":" in path[2:] else ""
        raise Refusal(f"cannot read {path}: {error.strerror}.{hint}") from None


def url_lines(url: str, token: str | None, timeout: float) -> Iterator[str | None]:
    if "@" in url.split("/")[2]:
        raise Refusal("a URL cannot hold a user or password. Use --token.")
    if token and not (token.strip().isascii() and token.strip().isprintable()):
        raise Refusal("the token must be printable ASCII.")
    deadline = time.monotonic() + timeout
    try:
        request = urllib.request.Request(url, None, {"Accept-Encoding": "gzip"})
        if token:  # A redirect must not take it to another server.
            request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
        body = io.BytesIO()
        with urllib.request.urlopen(request, timeout=timeout) as reply:
            while chunk := reply.read1(1 << 16):
                body.write(chunk)
                _check(body.tell())
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            if reply.length:
                raise ValueError("the reply was cut short")
        body.seek(0)
        yield from _lines(io.BufferedReader(body), _check)
    except HTTPError as error:
        error.close()
        hints = {401: " Check --token.", 403: " Check --token.", 404: " Is the path /metrics?"}
        raise Refusal(f"{url} answered {error.code}.{hints.get(error.code, '')}") from None
    except (OSError, HTTPException, ValueError, EOFError, zlib.error) as error:
        cause = getattr(error, "reason", error)
        raise Refusal(f"cannot read {url}: {getattr(cause, 'strerror', '') or cause}.") from None


def _check(size: int) -> None:
    if size > MAX_REPLY:
        raise ValueError(f"the reply is over {MAX_REPLY >> 20} MiB")


def _lines(file: Any, check: Callable[[int], None] | None = None) -> Iterator[str | None]:
    """Yield each line, or None for one that is too long. `check` is told the size so far."""
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    size, whole = 0, True
    with io.TextIOWrapper(file, "utf-8-sig", "replace") as text:
        while line := text.readline(MAX_LINE):
            if check:
                check(size := size + len(line))
            began, whole = whole, len(line) < MAX_LINE or line[-1] == "\n"
            if began:
                yield line if whole else None
