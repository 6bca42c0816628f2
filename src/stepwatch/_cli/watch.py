"""`stepwatch report --watch`: keeps showing the recent traffic at some URLs."""

import time
from argparse import Namespace
from collections import deque
from typing import NoReturn

from .._report.errors import CommandError
from .._report.findings import examine
from .._report.model.traffic import Traffic
from .._report.read.scrape import Scrape
from .._report.read.scrape_traffic import scrape_traffic
from .._report.read.sources import is_url
from .._report.views import terminal
from .._report.views.report import report_document
from .inputs import nothing_to_show, read_sources


def watch(urls: list[str], options: Namespace) -> NoReturn:
    """Scrape the URLs until interrupted, and show what was added within the window."""
    if options.json or not all(map(is_url, urls)):
        raise CommandError("--watch takes only /metrics URLs, and no --json.")
    reader, _ = read_sources(urls, options)
    if not reader.recognized_count:
        raise nothing_to_show(reader, urls, [])
    history = deque([(time.monotonic(), reader.scrape)])
    models, heading = scrape_traffic(reader.scrape), "Since the server started:"
    warnings: list[str] = []
    with terminal.live() as update:
        while True:
            update(report_document(list(map(examine, models)), warnings, heading=heading))
            time.sleep(max(options.window / 30, 0.5))
            try:
                reader, warnings = read_sources(urls, options)
                models, heading = _recent_traffic(history, reader.scrape, options.window)
            except CommandError as error:  # The server may only be restarting.
                models, warnings, heading = [], [str(error)], "Trying again."


def _recent_traffic(
    history: deque[tuple[float, Scrape]], scrape: Scrape, window: float
) -> tuple[list[Traffic], str]:
    """Add a scrape to `history`. Return the traffic of the last `window` seconds, and a title."""
    now = time.monotonic()
    if scrape.restarted_since(history[-1][1]):
        history.clear()
        history.append((now, scrape))
        return [], "The counts went down: the server restarted, or another worker answered."
    history.append((now, scrape))
    while len(history) > 2 and history[0][0] < now - window:
        history.popleft()
    oldest_time, oldest = history[0]
    models = scrape_traffic(scrape.minus(oldest))
    period = f"last {now - oldest_time:.0f} s"
    return models, f"The {period}:" if models else f"No requests in the {period}."
