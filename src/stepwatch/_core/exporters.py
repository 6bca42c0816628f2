"""What an exporter is: the public protocol, and how the built-in ones attach to a recorder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from .metrics import RecorderMetrics
from .pickling import PickledAsItsOptions
from .records import RequestRecord


@runtime_checkable
class Exporter(Protocol):
    """Receives the record of each finished request, on the thread that finished it.

    It may also have these methods:

    - `on_step(record)` receives the steps that no request's record counts, such as those that run
      outside a request.
    - `on_batch(record)` receives each batch's size.
    - `close()` is called at shutdown.

    None of them may block. What they raise is counted and logged, and harms nothing else.
    """

    def on_request(self, record: RequestRecord, /) -> None:
        """Take a finished request."""


@dataclass(frozen=True, kw_only=True)
class Attachment:
    """All that a built-in exporter needs from a recorder, besides the records.

    Attributes:
        attach: Tells it the recorder. It opens no file, thread or port yet, because this may be
            a preloading master.
        start: Opens what it needs. It is called in each process, at start-up or at first use.
        observers: What is to be called while requests run. `observers.py` lists the events.
        samples_while_idle: Whether it takes readings between requests, so that a late start leaves
            a gap.
    """

    attach: Callable[[RecorderMetrics], None]
    start: Callable[[], None]
    observers: tuple[object, ...] = ()
    samples_while_idle: bool = False


class BuiltInExporter(PickledAsItsOptions):
    """Adds set-up to our own exporters. They get the same records as any other exporter.

    After `close()`, each starts again when it is next used.
    """

    def _attachment(self) -> Attachment:
        """Say how a recorder is to set it up. Asking changes nothing."""
        raise NotImplementedError

    def close(self) -> None:
        """Flush, and release threads and files."""


def attachments_of(exporters: Iterable[Exporter]) -> list[Attachment]:
    return [each._attachment() for each in exporters if isinstance(each, BuiltInExporter)]
