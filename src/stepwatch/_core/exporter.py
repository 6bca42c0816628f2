"""What an exporter is: the public protocol, and the private hooks of the built-in ones."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from .host import Host
from .records import Labels, RequestRecord, StepRecord


@runtime_checkable
class Exporter(Protocol):
    """Receives each finished request, on the thread that finished it. It must not block.

    It may also have `on_step(record)`, for steps that reach no request's record, and `close()`,
    which is called at shutdown. What it raises is counted and logged, and harms nothing else.
    """

    def on_request(self, record: RequestRecord, /) -> None: ...


class Tracer(Protocol):
    """Follows steps while they run. It is given capture's own `Run`, `Call` and `Batch`.

    It keeps its state in their `span` attributes, and sets a call's `trace_id`.
    """

    def step_began(self, run: Any) -> None: ...

    def step_paused(self, run: Any) -> None:
        """A generator is about to yield."""

    def step_resumed(self, run: Any) -> None:
        """It goes on, perhaps in another context."""

    def step_ended(self, run: Any) -> None:
        """The garbage collector may call this, from any context."""

    def wait_began(self, call: Any) -> None: ...

    def batch_began(self, batch: Any) -> None: ...

    def batch_ended(self, batch: Any, error_type: str | None) -> None: ...

    def request_ended(self, call: Any) -> None:
        """The call's record fields are filled in, and exporters have yet to see it."""

    def request_forgotten(self, call: Any) -> None:
        """The call has turned out to be no traffic, so `request_ended` will not come."""


class BuiltIn:
    """The base of our own exporters. After `close()`, each starts again when it is next used."""

    _host: Host | None = None

    _shares = False
    """It keeps numbers or elects a worker in the host's store, so it stays with its first host."""

    _tracer: Tracer | None = None

    def _reads_drafts(self) -> bool:
        """Tell whether it can do without frozen records, which cost more than the rest together.

        A draft is capture's own object. It has a record's plain measurements and labels, and is
        valid only during the call.
        """
        return False

    def _request_shortcut(self, example: RequestRecord) -> Callable[[Any], None] | None:
        """Return a faster `on_request`, for usual requests that differ from this one only in times.

        It is called with the store's lock held, and reads only `duration`, `body_read`,
        `before_steps`, and each step's name and `duration`.
        """
        return None

    def _step_shortcut(self, example: StepRecord) -> Callable[[float], None] | None:
        """Return a faster `on_step`, which takes the duration of another such step."""
        return None

    def _bind(self, host: Host) -> None:
        """Learn the recorder. No file, thread or port yet: this may be a preloading master."""
        self._host = host

    def _start(self) -> None:
        """Called in each process at lifespan start-up or first use, and again after `close()`."""

    def _on_batch(self, labels: Labels, size: int) -> None:
        """Called once for each batch."""

    def on_request(self, record: RequestRecord, /) -> None:
        """Take a finished request."""

    def on_step(self, record: StepRecord, /) -> None:
        """Take a step that reaches no request's record."""

    def close(self) -> None:
        """Flush, and release threads and files."""
