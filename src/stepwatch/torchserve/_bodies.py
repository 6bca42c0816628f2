"""Turns a body into a handler's input, and its output into a reply, as TorchServe does."""

import io
import json
import struct
import sys
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote_plus, unquote_to_bytes

from starlette.responses import Response

from ._inputs import require

MAX_FORM_FIELDS = 1000
FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")


class Field(NamedTuple):
    """A field of a form, or a whole body that is no form."""

    content_type: str
    value: bytearray


def media_type(content_type: str) -> str:
    """Return a content type without its parameters."""
    return content_type.partition(";")[0].strip()


def parse_form(content_type: str, body: bytes) -> dict[str, Field]:
    """Return a form's fields by name. A broken form, or too many fields, raises ValueError.

    Starlette's own forms decode a field as text, and a handler must get the bytes that were sent.
    """
    if content_type.lower().startswith("multipart"):
        return _parse_multipart(content_type, body)
    # TorchServe drops a last field that has no `=`, such as JSON that `curl -d` sends as a form.
    others, _, last = body.rpartition(b"&")
    return parse_query(body if b"=" in last else others)


def parse_query(text: bytes) -> dict[str, Field]:
    """Return URL-encoded fields by name. Too many raise ValueError."""
    if text.count(b"&") >= MAX_FORM_FIELDS:
        raise ValueError(f"It has more than {MAX_FORM_FIELDS} fields.")
    fields = {}
    for pair in filter(None, text.split(b"&")):
        name, _, value = pair.partition(b"=")
        unquoted = bytearray(unquote_to_bytes(value.replace(b"+", b" ")))
        fields[unquote_plus(name.decode(errors="replace"))] = Field("", unquoted)
    return fields


def _parse_multipart(content_type: str, body: bytes) -> dict[str, Field]:
    multipart = require("python_multipart.multipart")
    parts: list[tuple[dict[bytes, bytes], bytearray]] = []  # The headers and content of each.
    header_names, ended = [], []

    def begin_part() -> None:
        if len(parts) == MAX_FORM_FIELDS:
            raise ValueError(f"It has more than {MAX_FORM_FIELDS} fields.")
        parts.append(({}, bytearray()))

    callbacks = {  # The body is written in one piece, so no header is split between two calls.
        "on_part_begin": begin_part,
        "on_header_field": lambda data, i, j: header_names.append(data[i:j].lower()),
        "on_header_value": lambda data, i, j: parts[-1][0].update({header_names[-1]: data[i:j]}),
        "on_part_data": lambda data, i, j: parts[-1][1].extend(data[i:j]),
        "on_end": lambda: ended.append(True),
    }
    if not (boundary := multipart.parse_options_header(content_type)[1].get(b"boundary")):
        raise ValueError("Its content type names no boundary.")
    multipart.MultipartParser(boundary, callbacks).write(body)
    if not ended:
        raise ValueError("It ends before its last boundary.")

    fields = {}
    for headers, content in parts:
        _, options = multipart.parse_options_header(headers.get(b"content-disposition", b""))
        if b"name" not in options:
            raise ValueError("A field has no name.")
        # Only a file keeps its content type, so a plain field is never decoded.
        declared = headers.get(b"content-type", b"application/octet-stream").decode("latin-1")
        kind = media_type(declared) if b"filename" in options else ""
        fields[options[b"name"].decode(errors="replace")] = Field(kind, content)
    return fields


def decode(field: Field) -> Any:
    """Return JSON as objects and text as a string. All else, and what fails, stays bytes."""
    with suppress(ValueError, RecursionError):
        if field.content_type == "application/json":
            return json.loads(field.value.decode())
        if field.content_type.startswith("text"):
            return field.value.decode()
    return field.value


def encode(result: object) -> bytes:
    """Return the body for one of a handler's results. One that is not JSON raises an error."""
    if isinstance(result, bytes | bytearray):
        return bytes(result)
    if isinstance(result, str):
        return result.encode()
    if (torch := sys.modules.get("torch")) and isinstance(result, torch.Tensor):
        torch.save(result, saved := io.BytesIO())
        return saved.getvalue()
    return json.dumps(result, indent=2).encode()


def json_reply(http_status: int, /, **content: object) -> Response:
    """Return a reply of the server's own, laid out as TorchServe's."""
    text = json.dumps(content, indent=2) + "\n"
    return Response(text, http_status, media_type="application/json")


def error_reply(status: int, kind: str, message: str) -> Response:
    """Return an error. `kind` is the name of the Java exception that clients know it by."""
    return json_reply(status, code=status, type=kind, message=message)


def header_text(text: str) -> str:
    """Return text that a header can hold, with `?` for each character that is not Latin-1."""
    return text.encode("latin-1", "replace").decode("latin-1")


def read_stream_message(message: bytes) -> tuple[int, str, dict[str, bytes]]:
    """Return the status, text and chunks (by request id) of `send_intermediate_predict_response`.

    A number is four bytes, big-endian, and a string is its length and then its bytes. The message
    is a status and a text, then an entry for each request, and then the number -1.
    """
    reader = io.BytesIO(message)

    def number() -> int:
        return int(struct.unpack("!i", reader.read(4))[0])

    def string() -> bytes:
        return reader.read(number())

    status, text, chunks = number(), string().decode(), {}
    while (length := number()) >= 0:
        request_id = reader.read(length).decode()
        # Skip the content type, status, phrase and headers, which are read from the context.
        string(), number(), string()
        for _ in range(number()):
            string(), string()
        chunks[request_id] = string()
    return status, text, chunks
