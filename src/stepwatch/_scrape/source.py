"""How an exporter that has something to show in a scrape attaches to a recorder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client.registry import Collector

from .._core.exporters import Attachment, Exporter, attachments_of
from .._core.metrics import RecorderMetrics
from .._store import Totals
from .family import Family


@dataclass(frozen=True, kw_only=True)
class ScrapeSource(Attachment):
    """The attachment of an exporter that keeps numbers in the workers' files.

    Attributes:
        kept_in: Where it keeps them already, if it has had a recorder. It cannot move.
        families: Returns what it shows of the server's numbers.
        process_families: Returns the server's values of the global registry's process metrics.
        before_reading: Brings up to date whatever it stores only now and then.
        registry: The app's own metrics, to be shown too.
        openmetrics: Whether to answer in OpenMetrics when asked.
        protobuf: Whether to answer in protobuf, with native histograms, when asked.
        served: False turns the endpoint off, unless an option or another exporter asks for it.
        address: A default for `metrics_address`.
        tls_files: The certificate's file and the private key's, for an `https` address.
    """

    kept_in: RecorderMetrics | None
    families: Callable[[Totals], Iterable[Family]]
    process_families: Callable[[Totals], Iterable[Family]] = lambda totals: ()
    before_reading: Callable[[], None] = lambda: None
    registry: Collector | None = None
    openmetrics: bool = False
    protobuf: bool = False
    served: bool = True
    address: str | None = None
    tls_files: tuple[str, str] | None = None


def scrape_sources(exporters: Iterable[Exporter]) -> list[ScrapeSource]:
    return [each for each in attachments_of(exporters) if isinstance(each, ScrapeSource)]
