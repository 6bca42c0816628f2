"""Lets concurrent scrapes share one rendering, which is kept compressed while it is being sent."""

import gzip
import io
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from .._runtime import watch_forks

PIECE_BYTES = 128 * 1024
_PATIENCE_SECONDS = 5.0  # One call of a collector that hangs must not stop all later scrapes.


class Rendering(NamedTuple):
    """A page, compressed to a small part of its `size`, since a client may be slow to read it."""

    gzipped: bytes
    size: int

    @classmethod
    def of(cls, page: bytes) -> "Rendering":
        return cls(gzip.compress(page, 1), len(page))

    def pieces(self, *, gzipped: bool) -> Iterator[bytes]:
        data = io.BytesIO(self.gzipped)
        read = data.read if gzipped else gzip.GzipFile(fileobj=data).read
        return iter(lambda: read(PIECE_BYTES), b"")


class Renderings:
    """Renders one page at a time. Scrapes that arrive meanwhile share the next rendering.

    A scrape never joins a rendering that has begun, whose numbers could be older than the scrape.
    """

    def __init__(self) -> None:
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._not_begun: dict[Hashable, Future[Rendering]] = {}
        self._last_finished = threading.Event()
        self._last_finished.set()

    def get(self, key: Hashable, render: Callable[[], bytes]) -> Rendering:
        """Wait for a rendering that begins after this call. Equal keys must mean equal pages."""
        ours: Future[Rendering] = Future()
        finished = threading.Event()
        with self._lock:
            shared = self._not_begun.setdefault(key, ours)
            if shared is ours:
                previous, self._last_finished = self._last_finished, finished
        if shared is ours:
            try:
                previous.wait(_PATIENCE_SECONDS)
                with self._lock:
                    del self._not_begun[key]
                ours.set_result(Rendering.of(render()))  # It runs collectors, so no lock is held.
            except BaseException as error:
                ours.set_exception(error)
            finally:
                finished.set()
        return shared.result()
