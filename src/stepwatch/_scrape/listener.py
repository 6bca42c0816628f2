"""The metrics endpoint on an address of its own, in threads that no event loop can block.

One process of the server holds a lock and the socket. The others stand by to take both over.
"""

import errno
import hashlib
import os
import socket
import socketserver
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .._core.pipeline import Pipeline
from .._runtime import Thread, start_thread, try_start_thread, watch_forks
from .._store import FileLock
from .access import is_local
from .endpoint import MAX_SCRAPES, Endpoint, text_reply

_POLL_SECONDS = 0.1
_Address = tuple[str, int] | str


def parse_address(address: object, scheme: str = "http") -> _Address:
    """Return a host and port, or the path of a Unix socket."""
    with suppress(ValueError, TypeError):
        if isinstance(address, tuple):
            host, port = address
            if isinstance(host, str) and 0 < int(port) < 2**16:
                return host, int(port)
        elif isinstance(address, str):
            text = address.strip()
            if text.startswith("unix:/"):
                return text.removeprefix("unix:")
            url = urlsplit(text if "//" in text else f"http://{text}")
            if url.scheme == scheme and url.port and url.path in ("", "/"):
                return url.hostname or "", url.port
    raise ValueError(
        f"metrics_address={address!r} is not an address. Write 'host:port', 'http://host:port' or "
        "'unix:/path'. For https, put a proxy in front of it."
    )


def _tls_context(certificate_file: str, private_key_file: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(certificate_file, private_key_file, password="")
    except OSError as error:
        raise ValueError(
            f"metrics_address: cannot use certificate_file {certificate_file!r} with "
            f"private_key_file {private_key_file!r}: {error}. Name a PEM certificate and its "
            "unencrypted PEM key."
        ) from error
    return context


class Listener:
    def __init__(
        self,
        pipeline: Pipeline,
        endpoint: Endpoint,
        address: object,
        path: str,
        tls_files: tuple[str, str] | None = None,
    ) -> None:
        self._pipeline = pipeline
        self._endpoint = endpoint
        files = tls_files if str(address).lower().startswith("https:") else None
        self._address = parse_address(address, "https" if files else "http")
        self._tls = _tls_context(*files) if files else None
        self._path = path
        self._server: _SocketServer | None = None
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        if self._server:
            self._server.socket.close()  # A forked child's copy would keep the port taken.
        self._server = None
        self._thread: Thread | None = None

    def start(self) -> None:
        """Listen, or stand by. Raises ValueError if another program has the address."""
        digest = hashlib.sha256(repr(self._address).encode()).hexdigest()[:8]
        lock = self._pipeline.store.election(f"listener-{digest}")
        try:
            # A dying worker may let go of its lock a moment before its socket, and a live one
            # takes a second to lock again after the lock's file is removed.
            self._bind(lock, retry_seconds=2)
        except OSError as error:
            message = f"metrics_address: cannot listen on {self._address}: {error}. Choose another."
            # The other listener may be a fellow worker, if nothing is shared, or the server that
            # this one replaces, in gunicorn's upgrade by SIGUSR2.
            if lock and "GUNICORN_PID" not in os.environ:
                raise ValueError(message) from error
            self._pipeline.faults.report("listener_error", message)
        self._stop = threading.Event()
        self._thread = start_thread("metrics", self._serve, lock, self._stop)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._stop.set()
            thread.join(5)

    def _bind(self, lock: FileLock | None, retry_seconds: float = 0) -> None:
        deadline = time.monotonic() + retry_seconds
        while self._server is None and (lock is None or lock.acquire()):
            try:
                self._server = _SocketServer(self._address, self._endpoint, self._path, self._tls)
            except OSError as error:
                if lock:
                    lock.release()
                if error.errno != errno.EADDRINUSE or time.monotonic() >= deadline:
                    raise
                time.sleep(_POLL_SECONDS)

    def _serve(self, lock: FileLock | None, stop: threading.Event) -> None:
        while not stop.is_set():
            if self._server:
                self._server.handle_request()
            elif not stop.wait(_POLL_SECONDS):
                with suppress(OSError):
                    self._bind(lock)
        if self._server:
            self._server.server_close()
            self._server = None
        if lock:
            lock.release()


class _SocketServer(socketserver.TCPServer):
    allow_reuse_address = True
    request_queue_size = MAX_SCRAPES
    timeout = _POLL_SECONDS

    def __init__(
        self, address: _Address, endpoint: Endpoint, path: str, tls: ssl.SSLContext | None
    ) -> None:
        self.endpoint, self.path, self._tls = endpoint, path, tls
        self._free_connections = threading.Semaphore(MAX_SCRAPES)
        if isinstance(address, str):
            self.address_family = socket.AF_UNIX
            _remove_if_stale(address)
        elif ":" in address[0]:
            self.address_family = socket.AF_INET6
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, client_address = super().get_request()
        if self._tls:  # The first read does the handshake, on the connection's own thread.
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, client_address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._free_connections.acquire(blocking=False)

    def process_request(self, request: Any, client_address: Any) -> None:
        if not try_start_thread("scrape", self._answer, request, client_address):
            self._hang_up(request)

    def _answer(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(OSError, ValueError):  # The client left, or sent no URL.
                self.finish_request(request, client_address)
        except Exception:
            self.handle_error(request, client_address)
        finally:
            self._hang_up(request)

    def _hang_up(self, request: Any) -> None:
        self._free_connections.release()
        self.shutdown_request(request)


def _remove_if_stale(path: str) -> None:
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                Path(path).unlink()


class _Handler(BaseHTTPRequestHandler):
    server: _SocketServer
    timeout = 10

    def do_GET(self) -> None:
        url, endpoint = urlsplit(self.path), self.server.endpoint
        if url.path.rstrip("/") != self.server.path.rstrip("/"):
            reply = text_reply(404, f"The metrics are at {self.server.path}.")
        else:
            header = self.headers.get
            refusal = endpoint.refusal(self.command, header)
            reply = refusal or endpoint.scrape(url.query, header, is_local=self._is_local())
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.writelines(reply.pieces)

    do_HEAD = do_POST = do_GET

    def _is_local(self) -> bool:
        headers = self.headers.items()
        scope = {
            "client": self.client_address,  # It is empty for a Unix socket.
            "http_version": self.request_version.removeprefix("HTTP/"),
            "headers": [(name.encode("latin-1"), text.encode("latin-1")) for name, text in headers],
        }
        return is_local(scope)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not traffic."""
