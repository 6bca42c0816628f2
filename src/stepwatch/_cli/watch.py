"""`stepwatch report --watch`: keeps showing the recent traffic at some URLs."""

import time
from argparse import Namespace
from collections import deque
from typing import NoReturn

from .._report.errors import CommandError
from .._report.read.scrape import Scrape
from .._report.read.scrape_load import utilization
from .._report.read.scrape_traffic import scrape_traffic
from .._report.read.sources import is_url
from .._report.views import terminal
from .._report.views.document import Document, Section
from .._report.views.report import report_document
from .._report.views.watch import vital_signs
from .inputs import nothing_to_show
from .live import Reading, read_live

_History = deque[tuple[float, Scrape]]


def watch(urls: list[str], options: Namespace) -> NoReturn:
    """Scrape the URLs until interrupted, and show what was added within the window."""
    if options.json or not all(map(is_url, urls)):
        raise CommandError("--watch takes only /metrics URLs, and no --json.")
    if options.by or options.since is not None or options.until is not None:
        raise CommandError("--watch does not go with --by, --since or --until. See --window.")
    reading = read_live(urls, options)
    if not reading.reader.recognized_count:
        raise nothing_to_show(reading.reader, urls, [])
    history = deque([(time.monotonic(), reading.reader.scrape)])
    screen = _screen(reading, "Since the server started", reading.reader.scrape, 0.0, options)
    with terminal.live() as update:
        while True:
            update(screen)
            time.sleep(max(options.window / 30, 0.5))
            try:
                screen = _next_screen(read_live(urls, options, options.window), history, options)
            except CommandError as error:  # The server may only be restarting.
                screen = report_document([], [str(error)], top=Section("Trying again.", "", []))


def _next_screen(reading: Reading, history: _History, options: Namespace) -> Document:
    """Add the scrape to `history`, and show what has been added within the window."""
    now, scrape = time.monotonic(), reading.reader.scrape
    if scrape.restarted_since(history[-1][1]):
        history.clear()
        history.append((now, scrape))
        heading = "The counts went down: the server restarted, or another worker answered."
        return _screen(reading, heading, Scrape(), 0.0, options)
    history.append((now, scrape))
    while len(history) > 2 and history[0][0] < now - options.window:
        history.popleft()
    oldest_time, oldest = history[0]
    seconds = now - oldest_time
    return _screen(reading, f"The last {seconds:.0f} s", scrape.minus(oldest), seconds, options)


def _screen(
    reading: Reading, heading: str, scrape: Scrape, seconds: float, options: Namespace
) -> Document:
    """`scrape` has what was added in the last `seconds`, which are 0 if that is not known."""
    models, now = reading.examine(scrape_traffic(scrape), options.target)
    if seconds and not models:
        heading = f"No request has ended in the last {seconds:.0f} s."
    top = vital_signs(heading, models, seconds, utilization(scrape, seconds) if seconds else {})
    return report_document(models, reading.warnings, now=now, top=top)
