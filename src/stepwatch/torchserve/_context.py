"""The `context` that a handler is called with, with the members of TorchServe's."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

from .._capture.current import current_requests
from .._capture.request import Request
from .._core.ids import new_uuid
from ._handler_metrics import MetricCache, Metrics
from ._ids import current_handler_ids


class _Headers(dict[str, Any]):
    """Finds a header in any letter case. ASGI lowers the names, and TorchServe does not."""

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class RequestProcessor:
    """One request's headers, and the status and headers that the handler gives its reply.

    Args:
        request_header: The request's headers, by lower-case name.
    """

    def __init__(self, request_header: Mapping[str, Any]) -> None:
        self._request_headers = _Headers(request_header)
        self._response_headers: dict[str, str] = {}
        self._status = 200
        self._phrase: str | None = None

    def get_request_property(self, key: str) -> Any:
        """Return a request header, whatever the letter case of `key`, or None."""
        return self._request_headers.get(key)

    def get_request_properties(self) -> dict[str, Any]:
        """Return all of the request's headers."""
        return self._request_headers

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        """Set the reply's status. The phrase is kept, but ASGI has no way to send one."""
        self._status, self._phrase = code, reason_phrase

    def get_response_status_code(self) -> int:
        """Return the reply's status, which is 200 until it is set."""
        return self._status

    def get_response_status_phrase(self) -> str | None:
        """Return the phrase that was set with the status."""
        return self._phrase

    def add_response_property(self, key: str, value: str) -> None:
        """Set a header of the reply."""
        self._response_headers[key] = value

    def get_response_header(self, key: str) -> str | None:
        """Return a header that was set on the reply, or None."""
        return self._response_headers.get(key)

    def get_response_headers(self) -> dict[str, str]:
        """Return the headers that were set on the reply."""
        return self._response_headers


class Context:
    """What a handler knows of its model and its requests. `TorchServeExporter.context` makes one.

    `idx` is always a request's position in the batch. By default the batch is whatever request
    the calling code is serving, so one context serves concurrent requests. A server that makes one
    call at a time can instead assign `request_ids` and `request_processor` before each call, as
    `handler_app` does. The assigned values are then seen from every thread.

    Attributes:
        model_name: The name that the model is served under.
        manifest: The archive's MANIFEST.json. Without one, its `model` has only `modelName`.
        model_yaml_config: The archive's model YAML, or an empty dict.
        system_properties: `model_dir`, `gpu_id`, `batch_size`, `server_name`, `server_version` and
            `limit_max_image_pixels`.
        metrics: Emits the handler's own metrics.
        cl_socket: Under `handler_app`, what TorchServe's `send_intermediate_predict_response`
            writes a stream's chunks to.
        stopping_criteria: For a handler to set. Only continuous batching would read it.
        header_key_sequence_id, header_key_sequence_start, header_key_sequence_end: The names of
            the request headers that place a request in a sequence.
    """

    def __init__(self, model_name: str, cache: MetricCache) -> None:
        self.model_name = model_name
        self.manifest: dict[str, Any] = {"model": {"modelName": model_name}}
        self.model_yaml_config: dict[str, Any] = {}
        self.system_properties: dict[str, Any] = {
            "model_dir": os.getcwd(),
            "gpu_id": None,
            "batch_size": 1,
            "server_name": "MMS",  # This is what TorchServe 0.12 calls itself here.
            "server_version": "0.12.0",
            "limit_max_image_pixels": True,
        }
        self.metrics = Metrics(self, cache)
        self.cl_socket: Any = None
        self.stopping_criteria: Any = None
        self.header_key_sequence_id = _header_name("ts_request_sequence_id")
        self.header_key_sequence_start = _header_name("ts_request_sequence_start")
        self.header_key_sequence_end = _header_name("ts_request_sequence_end")

        self._assigned_ids: dict[int, str] | None = None
        self._assigned_processors: list[RequestProcessor] | None = None
        self._id_outside_requests = new_uuid()

    @property
    def request_ids(self) -> dict[int, str]:
        """The requests' ids, by position. They are never a client's text.

        Outside any request, there is one throwaway id.
        """
        if self._assigned_ids is not None:
            return self._assigned_ids
        return dict(enumerate(current_handler_ids() or [self._id_outside_requests]))

    @request_ids.setter
    def request_ids(self, ids: dict[int, str] | None) -> None:
        self._assigned_ids = ids

    @property
    def request_processor(self) -> list[RequestProcessor]:
        """Each request's headers and reply, by position. Outside any request, an empty one."""
        if self._assigned_processors is not None:
            return self._assigned_processors
        return [_processor_of(each) for each in current_requests()] or [RequestProcessor({})]

    @request_processor.setter
    def request_processor(self, processors: list[RequestProcessor] | None) -> None:
        self._assigned_processors = processors

    def get_request_id(self, idx: int = 0) -> str | None:
        """Return a request's id, or None if the batch has no such position."""
        return self.request_ids.get(idx)

    def get_request_header(self, idx: int, key: str) -> Any:
        """Return a request's header, whatever the letter case of `key`, or None.

        Under `handler_app`, a key of the request's data gives `{"content-type": ...}` for it.
        """
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, Any]:
        """Return all of a request's headers, by lower-case name."""
        return self.request_processor[idx].get_request_properties()

    def get_sequence_id(self, idx: int) -> Any:
        """Return the header that names a request's sequence, or None."""
        return self.get_request_header(idx, self.header_key_sequence_id)

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        """Set the HTTP status of one request's reply."""
        self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        """Set the HTTP status of every reply of the batch."""
        for processor in self.request_processor:
            processor.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        """Return a reply's status and phrase, which are 200 and None until they are set."""
        processor = self.request_processor[idx]
        return processor.get_response_status_code(), processor.get_response_status_phrase()

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        """Set a header of one request's reply."""
        self.request_processor[idx].add_response_property(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        """Return the headers that were set on a reply."""
        return self.request_processor[idx].get_response_headers()

    def set_response_content_type(self, idx: int, value: str) -> None:
        """Set a reply's content type. Without this it has none."""
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        """Return the content type that was set on a reply, or None."""
        return self.request_processor[idx].get_response_header("content-type")


def _header_name(default: str) -> str:
    """Return a sequence header's name, which the variable of that name in capitals overrides."""
    return os.environ.get(default.upper(), default)


_processors: "weakref.WeakKeyDictionary[Request, RequestProcessor]" = weakref.WeakKeyDictionary()


def _processor_of(request: Request) -> RequestProcessor:
    if known := _processors.get(request):
        return known
    carrier = request.carrier
    headers = carrier.trace_headers() if carrier else {}
    last_values = {name: values[-1] for name, values in headers.items()}
    return _processors.setdefault(request, RequestProcessor(last_values))
