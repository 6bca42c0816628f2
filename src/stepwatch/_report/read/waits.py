"""The waits before the app, which are known for only some requests."""

from typing import NamedTuple

from ..model.notes import Caveat, Note

_NEARLY_ALL = 0.9


class WaitCoverage(NamedTuple):
    """How many requests there were, and for how many each wait was measured."""

    requests: float
    proxy_count: float
    server_count: float

    def notes(self, *, diagnosed: bool) -> list[Note]:
        """Return notes on what the total leaves out, or estimates."""
        notes, requests = [], self.requests
        if diagnosed and not self.server_count:
            notes.append(Caveat.SERVER_WAIT_UNKNOWN())
        elif 0 < self.server_count < _NEARLY_ALL * requests:
            notes.append(Caveat.SERVER_WAIT_SAMPLED(measured=self.server_count, requests=requests))
        if 0 < self.proxy_count < _NEARLY_ALL * requests:
            notes.append(Caveat.PROXY_WAIT_PARTIAL(measured=self.proxy_count, requests=requests))
        return notes
