"""A recorder's numbers and labels: what its built-in exporters are given to work with."""

import re
from urllib.parse import quote

from .._store import DefaultName, Spec, Store
from .faults import Faults
from .labels import Labeler
from .schema import DimensionSchema


class Host:
    def __init__(self, schema: DimensionSchema, name: str | None, *, shared: bool) -> None:
        if name is not None and not (isinstance(name, str) and 1 <= len(quote(name)) <= 60):
            raise ValueError(f"name must be a string of 1 to 60 ASCII characters, not {name!r}.")
        self.schema, self.name = schema, name
        self.default_name = DefaultName() if shared and name is None else None
        # Fit for a file name, also where the file system ignores case, and never a default name.
        stem = "n-" + re.sub(rb"[^a-z0-9_-]", _escaped, (name or "").encode()).decode()
        self.store = Store((self.default_name or (lambda: stem)) if shared else None)
        self.faults = Faults(self.store)
        self.labeler = Labeler(schema, self.store, self.faults)
        fixed = tuple(self.labeler.fixed)
        self.in_flight = self.store.table(
            Spec("stepwatch_requests_in_flight", "sum", "Requests being served now.", fixed)
        )
        self.waiting = self.store.table(
            Spec("stepwatch_requests_waiting", "sum", "Requests in a declared wait now.", fixed)
        )


def _escaped(match: re.Match[bytes]) -> bytes:
    return b"%%%02x" % match[0][0]
