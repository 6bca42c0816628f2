"""The Server-Timing header, which browsers show beside a request."""

import re
from operator import attrgetter
from urllib.parse import quote

from .._capture.request import Request

_MAX_METRICS = 32
_MAX_NAME_LENGTH = 64
_MAX_DESCRIPTION = 180  # Percent-encoded, this is twenty characters of three bytes each.


def server_timing(request: Request) -> bytes:
    """Return the header's value: the time so far of each step that has ended."""
    totals: dict[str, float] = {}
    for run in sorted(request.pending_steps, key=attrgetter("order")):
        totals[run.name] = totals.get(run.name, 0.0) + run.duration
    if request.unlisted_steps:
        request.unlisted_steps.add_to(totals)
    metrics: dict[str, str] = {}
    for name, seconds in list(totals.items())[:_MAX_METRICS]:
        token = re.sub(r"[^A-Za-z0-9_.-]", "_", name[:_MAX_NAME_LENGTH])
        parameters = f";dur={seconds * 1000:.3f}"
        if token != name:
            # A header is ASCII, so other characters are percent-encoded, as in a URL.
            description = quote(name[:_MAX_NAME_LENGTH], safe=" /:()[]<>")[:_MAX_DESCRIPTION]
            parameters += f';desc="{description}"'
            while token in metrics or token in totals:
                token += "_"
        metrics[token] = token + parameters
    return ", ".join(metrics.values()).encode()
