"""Finds the requests that met a stall while their worker started, as when it loads a model."""

from collections.abc import Mapping
from math import inf

import numpy as np

from ..model.causes import STALL_SECONDS
from ..model.request import LOOP_LAG, PROXY_WAIT, SERVER_WAIT, LoggedRequest, Model
from ..model.table import Mask, Quantity, RequestTable

_MAX_FIRST_ENDS = 50_000


class WarmUp:
    """When each worker first finished a request for each model, or route that has no model.

    It sees every line, so the start of a period, of a group or of a file is never taken for a
    worker's start.
    """

    def __init__(self) -> None:
        self._first_ends: dict[tuple[Model | str | None, str | None], float] = {}

    def see(self, request: LoggedRequest) -> None:
        key = request.model if request.inference else request.route, request.worker
        end, first_ends = (request.arrived_at or 0.0) + request.total, self._first_ends
        if end < first_ends.get(key, inf) and (
            key in first_ends or len(first_ends) < _MAX_FIRST_ENDS
        ):
            first_ends[key] = end

    def mask(
        self, table: RequestTable, model_or_route: Model | str, workers: Mapping[int, str | None]
    ) -> Mask:
        """Return the requests that met a stall, during which their worker had yet to finish any.

        One that waited while the worker finished others was in a queue, however early it came.
        """
        lag, proxy_wait, server_wait = (
            np.nan_to_num(table.column(Quantity.MEASURE, name))
            for name in (LOOP_LAG, PROXY_WAIT, SERVER_WAIT)
        )
        codes, code_of_row = np.unique(table.rows["worker"], return_inverse=True)
        keys = ((model_or_route, workers.get(code)) for code in codes)
        first_ends = np.array([self._first_ends.get(key, 0.0) for key in keys])
        until_first_end = first_ends[code_of_row] - (table.rows["arrived_at"] + proxy_wait)
        warm_up: Mask = np.minimum(lag + server_wait, until_first_end) >= STALL_SECONDS
        return warm_up
