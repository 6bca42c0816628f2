"""Numbers shared by the processes of one server. Knows nothing of ASGI or models."""

from . import histograms
from .identity import identify, mark_process_as_serving
from .limits import OTHER, LabelLimiter, Limit, Values
from .locks import FileLock
from .removals import Removal
from .spec import DROPPED, LARGEST, Snapshot, Spec, Totals
from .store import Store
from .table import Table

__all__ = [
    "DROPPED",
    "LARGEST",
    "OTHER",
    "FileLock",
    "LabelLimiter",
    "Limit",
    "Removal",
    "Snapshot",
    "Spec",
    "Store",
    "Table",
    "Totals",
    "Values",
    "histograms",
    "identify",
    "mark_process_as_serving",
]
