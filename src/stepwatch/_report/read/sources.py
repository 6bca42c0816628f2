"""Reads lines from files, directories, standard input and URLs."""

import gzip
import io
import os
import re
import sys
import time
import urllib.request
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from email.message import Message
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from ..._scrape.access import HOP_HEADER
from ..errors import CommandError
from .scrape import ACCEPT

MAX_LINE_LENGTH = 1 << 20  # In characters.
MAX_REPLY_BYTES = 512 << 20  # Before and after decompression.

ProgressCallback = Callable[[int, float | None], None]
"""Takes the number of lines read, and the fraction of the file done if its size is known."""

_HeadersCallback = Callable[[Message], None]

_GZIP_MAGIC = b"\x1f\x8b"
# Rotated logs have a further ending, as in app.log.1, app.log-20260105 or requests.jsonl.gz.
_LOG_FILE_NAME = re.compile(r"[^.].*\.(?:log|jsonl|ndjson)(?:[._-]\d[\d._-]*)?(?:\.gz)?", re.I)


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def display_name(source: str) -> str:
    return "standard input" if source == "-" else source


def files_of(source: str) -> list[str]:
    """Return the log files in a directory. Any other source stands for itself."""
    if source == "-" or is_url(source) or not os.path.isdir(source):
        return [source]
    try:
        names = sorted(filter(_LOG_FILE_NAME.fullmatch, os.listdir(source)))
    except OSError as error:
        raise CommandError(f"cannot read {source}: {error.strerror}.") from None
    if paths := list(filter(os.path.isfile, (os.path.join(source, name) for name in names))):
        return paths
    raise CommandError(
        f"the directory {source} has no .log, .jsonl or .ndjson file. Name the files to read."
    )


def file_lines(path: str, warnings: list[str], progress: ProgressCallback) -> Iterator[str | None]:
    """Yield the lines of a file, or of standard input for "-". None is a line that is too long."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            for count, line in enumerate(_lines(file, display_name(path))):
                if not count % 8192:
                    progress(count, file.tell() / size if size else None)
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        warnings.append(
            f"{path} is a gzip file that is cut short or damaged; it was read that far."
        )
    except OSError as error:
        hint = " A URL starts with http:// or https://." if ":" in path[2:] else ""
        raise CommandError(f"cannot read {path}: {error.strerror}.{hint}") from None


def url_lines(
    url: str, token: str | None, timeout: float, on_headers: _HeadersCallback | None = None
) -> Iterator[str | None]:
    """Yield the lines of a URL's reply. None is a line that is too long."""
    if "@" in url.split("/")[2]:
        raise CommandError("a URL cannot hold a user or password. Use --token.")
    if token and not (token.strip().isascii() and token.strip().isprintable()):
        raise CommandError("the token must be printable ASCII.")
    try:
        yield from _lines(_download(url, token, timeout, on_headers), url, _check_reply_size)
    except HTTPError as error:
        error.close()
        not_found = " Is the path /metrics? Through a proxy, the app needs a metrics_token."
        hints = {401: " Check --token.", 403: " Check --token.", 404: not_found}
        raise CommandError(f"{url} answered {error.code}.{hints.get(error.code, '')}") from None
    except (OSError, HTTPException, ValueError, EOFError, zlib.error) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, TimeoutError):
            raise CommandError(
                f"{url} does not answer: it timed out after {timeout:g} s. If its host can be "
                "reached, the server is stopped or overloaded, or its event loop or the GIL is "
                "held. A server with a metrics_address answers there even while its loop is held."
            ) from None
        reason = getattr(cause, "strerror", "") or cause
        raise CommandError(f"cannot read {url}: {reason}.") from None


def _download(
    url: str, token: str | None, timeout: float, on_headers: _HeadersCallback | None
) -> io.BufferedReader:
    """Fetch the whole reply first, so that the time for parsing it does not count as a timeout."""
    deadline = time.monotonic() + timeout
    request = urllib.request.Request(url, None, {"Accept": ACCEPT, "Accept-Encoding": "gzip"})
    request.add_header(HOP_HEADER, "timeout=1")  # It shows the server that no proxy is between us.
    if token:  # A redirect must not take the token to another server.
        request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
    body = io.BytesIO()
    with urllib.request.urlopen(request, timeout=timeout) as reply:
        if on_headers:
            on_headers(reply.headers)
        while chunk := reply.read1(1 << 16):
            body.write(chunk)
            _check_reply_size(body.tell())
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
        if reply.length:
            raise ValueError("the reply was cut short")
    body.seek(0)
    return io.BufferedReader(body)


def _check_reply_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise ValueError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")


def _lines(
    file: Any, name: str, check_size: Callable[[int], None] | None = None
) -> Iterator[str | None]:
    """Decompress and decode a binary file. `check_size` is called with the length read so far."""
    if file.peek(2).startswith(_GZIP_MAGIC):
        file = gzip.GzipFile(fileobj=file)
    if file.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise CommandError(
            f"{name} is in UTF-16, as Windows PowerShell's > writes it. Save it as UTF-8, for "
            "example with: Get-Content OLD | Set-Content -Encoding utf8 NEW"
        )
    size = 0
    at_line_start = True
    # Only "\n" ends a line, because Prometheus's format leaves "\r" in a label's value unescaped.
    with io.TextIOWrapper(file, "utf-8-sig", "replace", newline="\n") as text:
        while piece := text.readline(MAX_LINE_LENGTH):
            if check_size:
                check_size(size := size + len(piece))
            at_line_end = len(piece) < MAX_LINE_LENGTH or piece[-1] == "\n"
            if at_line_start:
                yield piece if at_line_end else None
            at_line_start = at_line_end
