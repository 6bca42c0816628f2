"""Collects the requests of all logs into one `RequestTable`, in bounded memory."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from math import nan
from typing import Any, NamedTuple

import numpy as np

from ..._core.labels import UNKNOWN_MODEL
from ..model.causes import BEFORE_APP, CauseSite, StackFrame
from ..model.needs import NeedSite, Resource, ServerSetup
from ..model.parts import PROXY_QUEUE, SERVER_QUEUE, Phase
from ..model.request import (
    APP_SECONDS,
    LOOP_LAG,
    MAX_NAME_LENGTH,
    PROXY_WAIT,
    SERVER_WAIT,
    TOTAL,
    LoggedRequest,
    Model,
    SecondsByPart,
)
from ..model.table import (
    CELL,
    ONLY_TIMES,
    OUTCOMES,
    ROW,
    WITH_CAUSES,
    WITH_LOOP_LAG,
    Quantity,
    RequestTable,
)
from ..model.traffic import Source
from .warm_up import WarmUp

OTHER = "_other"  # The name under which everything past a limit on names is counted.
IN_APP = "app"  # A request's stages are the two in `BEFORE_APP`, and this one.

MAX_CELLS = 2_000_000  # Past this, the table is halved. A request has 12 to 30 cells.

_CELLS_PER_CHUNK = 50_000  # So many are kept in lists, before they go into arrays.
_MAX_NAMES = {  # For each family of names, how many one scope may have, and all scopes together.
    "model": (250, 2_000),  # The scope is a log format.
    "route without a model": (250, 250),
    "group": (250, 250),
    "worker": (1_000, 1_000),
    "step": (200, 40_000),  # From here on, the scope is a section.
    "value": (32, 10_000),
    "route": (250, 2_000),
    "site": (20_000, 50_000),
    "setup": (100, 10_000),
}
_FAMILIES = {  # Of the names of columns. Measures need no limit, since we name them.
    Quantity.DURATION: "step",
    Quantity.SELF_TIME: "step",
    Quantity.VALUE: "value",
    Quantity.ROUTE_TOTAL: "route",
    Quantity.LOOP_HOLD: "route",
    Quantity.CAUSE: "site",
    Quantity.NEED: "site",
    Quantity.SETUP: "setup",
}
_MAX_FOUND = 20  # Requests that --request shows.
_SLOWEST_COUNT = 10
_MAX_SIZE_OF_SLOWEST = 100_000  # In all sections together, in the units of `LoggedRequest.size`.
_PARTS_OF_SHORTENED_REQUEST = 5
_MAX_STACK_FRAMES = 100_000  # In the distinct stacks of all sections. Later stacks are not kept.
_ID_SAMPLE_SIZE = 10_000
_OUTCOME_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}


class SectionKey(NamedTuple):
    """What sets one section's requests apart from all others."""

    source: Source
    model: Model
    route: str | None = None
    """Only for requests that have no model."""
    group: str | None = None


class _ColumnCodes(dict[Any, int]):
    """The codes of one section's columns of one quantity. Looking up a new name adds it."""

    def __init__(self, add: Callable[[Any], int | None], fold: Callable[[Any], int]) -> None:
        self._add, self._fold = add, fold

    def __missing__(self, name: Any) -> int:
        if (code := self._add(name)) is None:
            return self._fold(name)  # Not remembered, since there may be no end to such names.
        self[name] = code
        return code


class LogSection:
    """What the log keeps of a section beside its rows."""

    def __init__(self, key: SectionKey, code: int, columns: dict[Quantity, _ColumnCodes]) -> None:
        self.key, self.code = key, code
        self.measure_code = columns[Quantity.MEASURE].__getitem__
        self.duration_code = columns[Quantity.DURATION].__getitem__
        self.self_time_code = columns[Quantity.SELF_TIME].__getitem__
        self.cause_code = columns[Quantity.CAUSE].__getitem__
        self.value_code = columns[Quantity.VALUE].__getitem__
        self.route_total_code = columns[Quantity.ROUTE_TOTAL].__getitem__
        self.loop_hold_code = columns[Quantity.LOOP_HOLD].__getitem__
        self.need_code = columns[Quantity.NEED].__getitem__
        self.setup_code = columns[Quantity.SETUP].__getitem__
        self.latest_server_waits: dict[int, float] = {}  # By worker.
        self.latest_ends: dict[int, float] = {}
        # A heap. Of requests that took equally long, the second item keeps the earlier ones.
        self.slowest: list[tuple[float, int, LoggedRequest]] = []
        self.has_shortened_requests = False
        self.stacks: dict[tuple[CauseSite, tuple[StackFrame, ...]], float] = {}


class RequestLog:
    """The requests of every log format. Formats stay apart, because a server may write several.

    Args:
        wanted_id: Requests with this id are kept whole, in `found`.
    """

    def __init__(self, wanted_id: str | None = None) -> None:
        self.sections: dict[SectionKey, LogSection] = {}
        self.found: defaultdict[Source, list[LoggedRequest]] = defaultdict(list)
        # Enough to tell if two formats log the same requests.
        self.first_ids: defaultdict[Source, set[str]] = defaultdict(set)
        self.workers: dict[str | None, int] = {}
        self.warm_up = WarmUp()
        self._wanted_id = wanted_id and wanted_id[:MAX_NAME_LENGTH]
        self._names: defaultdict[tuple[str, object], set[Hashable]] = defaultdict(set)
        self._name_counts: Counter[str] = Counter()
        self._column_codes: dict[tuple[Quantity, Any], int] = {}
        self._size_of_slowest = self._stack_frames = 0
        self._countdown = count(0, -1)
        # The latest requests, in lists. Earlier ones are in the chunks.
        self._rows: list[tuple[Any, ...]] = []
        self._cell_counts: list[int] = []
        self._cell_columns: list[int] = []
        self._cell_values: list[float] = []
        self._row_chunks, self._cell_chunks = [np.empty(0, ROW)], [np.empty(0, CELL)]

    def add(self, source: Source, request: LoggedRequest) -> None:
        section = self._section_of(source, request)
        worker = self.workers.get(request.worker) or self._add_worker(request.worker)
        self._add_row(section, worker, request)
        if request.causes:
            self._add_stacks(section, request)
        if len(section.slowest) < _SLOWEST_COUNT or request.total > section.slowest[0][0]:
            self._keep_as_slow(section, request)
        if len(ids := self.first_ids[source]) < _ID_SAMPLE_SIZE:
            ids.add(request.id)
        if request.id == self._wanted_id and len(self.found[source]) < _MAX_FOUND:
            self.found[source].append(request)
        if len(self._cell_values) >= _CELLS_PER_CHUNK:
            self._end_chunk()

    def table(self) -> RequestTable:
        """Return all requests so far."""
        self._end_chunk()
        return self._join_chunks()

    def section(self, key: SectionKey) -> LogSection:
        """Return a section, and add it if it is new. Names past their limit are folded."""
        source, model, route, group = key
        if route is not None:
            route = route if self._admit("route without a model", None, route) else OTHER
        elif not self._admit("model", source, model):
            model = OTHER, OTHER
        if group is not None and not self._admit("group", None, (model, group)):
            group = OTHER
        if (key := SectionKey(source, model, route, group)) not in self.sections:
            code = len(self.sections)
            columns = {
                each: _ColumnCodes(partial(self._add_column, code, each), partial(self._fold, each))
                for each in Quantity
            }
            self.sections[key] = LogSection(key, code, columns)
        return self.sections[key]

    def _section_of(self, source: Source, request: LoggedRequest) -> LogSection:
        key: Any  # A plain tuple equals a `SectionKey`, and is much quicker to build.
        if request.inference:
            key = source, request.model, None, request.group
        else:
            key = source, ("", ""), request.route, None
        return self.sections.get(key) or self.section(key)

    def _add_worker(self, worker: str | None) -> int:
        """Return a new code, from 1 up. The workers past the limit share the code 0."""
        if not self._admit("worker", None, worker):
            return 0
        return self.workers.setdefault(worker, len(self.workers) + 1)

    def _add_row(self, section: LogSection, worker: int, request: LoggedRequest) -> None:
        total, durations, self_times = request.total, request.durations, request.self_times
        measures, columns, values = request.measures, self._cell_columns, self._cell_values
        earlier_cells = len(values)
        detail = WITH_LOOP_LAG if LOOP_LAG in measures else ONLY_TIMES
        if request.server_wait_estimate is not None:
            section.latest_server_waits[worker] = request.server_wait_estimate
        if SERVER_WAIT in measures:
            section.latest_server_waits[worker] = measures[SERVER_WAIT]
        elif request.causes is not None and section.latest_server_waits:
            waits = _estimate_waits(request, section.latest_server_waits.get(worker, 0.0))
            total = measures[APP_SECONDS] + sum(waits.values())
            durations, self_times = durations | waits, self_times | waits

        measures[TOTAL] = total
        columns += map(section.measure_code, measures)
        values += measures.values()
        columns += map(section.duration_code, durations)
        values += durations.values()
        columns += map(section.self_time_code, self_times)
        values += self_times.values()
        if request.values:
            columns += map(section.value_code, request.values)
            values += request.values.values()
        if request.route is not None and section.key.model == UNKNOWN_MODEL:
            columns.append(section.route_total_code(request.route))
            values.append(total)
        if request.causes is not None:
            detail = WITH_CAUSES
            columns.append(section.loop_hold_code(request.route))
            values.append(request.loop_held * request.sample_weight)
            for cause, seconds, site, _, _ in request.causes:
                is_measured = cause in BEFORE_APP
                columns.append(section.cause_code((cause if is_measured else IN_APP, site)))
                values.append(seconds if is_measured else seconds * request.sample_weight)
        if request.setup:
            columns.append(section.setup_code(request.setup))
            values.append(1.0)
            for need_site, seconds in request.needs:
                columns.append(section.need_code(need_site))
                values.append(seconds * request.sample_weight)

        since_last_end = nan
        if request.arrived_at is not None:
            end = request.arrived_at + request.total
            since_last_end = abs(end - section.latest_ends.get(worker, 0.0))
            section.latest_ends[worker] = end
        outcome, arrived_at = _OUTCOME_CODES[request.outcome], request.arrived_at
        self._rows.append(
            (
                section.code,
                outcome,
                detail,
                worker,
                request.weight,
                total,
                arrived_at,
                since_last_end,
            )
        )
        self._cell_counts.append(len(values) - earlier_cells)

    def _add_stacks(self, section: LogSection, request: LoggedRequest) -> None:
        for entry in request.causes or ():
            if not entry.stack:
                continue
            key = entry.site, entry.stack
            if (seconds := section.stacks.get(key)) is None:
                if self._stack_frames > _MAX_STACK_FRAMES:
                    continue
                self._stack_frames += len(entry.stack)
            weight = 1.0 if entry.cause in BEFORE_APP else request.sample_weight
            section.stacks[key] = (seconds or 0.0) + entry.seconds * weight * request.weight

    def _end_chunk(self) -> None:
        """Move the lists into arrays, and halve the table if it is full."""
        first_row = sum(map(len, self._row_chunks))
        cells = np.empty(len(self._cell_values), CELL)
        row_numbers = np.arange(first_row, first_row + len(self._rows))
        cells["row"] = np.repeat(row_numbers, np.array(self._cell_counts, int))
        cells["column"], cells["value"] = self._cell_columns, self._cell_values
        rows = np.array(self._rows, ROW)
        cells["count"] = rows["weight"][cells["row"] - first_row]
        cells["sum"] = cells["value"] * cells["count"]
        self._row_chunks.append(rows)
        self._cell_chunks.append(cells)
        self._rows, self._cell_counts, self._cell_columns, self._cell_values = [], [], [], []
        if sum(map(len, self._cell_chunks)) > MAX_CELLS:
            table = self._join_chunks().halved()
            self._row_chunks, self._cell_chunks = [table.rows], [table.cells]

    def _join_chunks(self) -> RequestTable:
        rows, cells = np.concatenate(self._row_chunks), np.concatenate(self._cell_chunks)
        self._row_chunks, self._cell_chunks = [rows], [cells]
        return RequestTable(rows, cells, list(self._column_codes))

    def _add_column(self, section: int, quantity: Quantity, name: Any) -> int | None:
        """Return the code of a column that is new to a section, or None if it has too many."""
        family = _FAMILIES.get(quantity)
        if family and not isinstance(name, Phase) and not self._admit(family, section, name):
            return None
        return self._column_codes.setdefault((quantity, name), len(self._column_codes))

    def _fold(self, quantity: Quantity, name: Any) -> int:
        """Return the code of the column in which a name past the limit is counted."""
        other: object = OTHER
        if quantity is Quantity.CAUSE:
            other = name[0], CauseSite(name[1].cause)
        elif quantity is Quantity.NEED:
            other = NeedSite(Resource(name.resource.kind))
        elif quantity is Quantity.SETUP:
            other = ServerSetup(workers=0, cores=1.0)
        return self._column_codes.setdefault((quantity, other), len(self._column_codes))

    def _admit(self, family: str, scope: object, name: Hashable) -> bool:
        """Tell whether a name is within the limits on its family, and count it if it is new."""
        names, (in_scope, in_all) = self._names[family, scope], _MAX_NAMES[family]
        if name not in names and len(names) < in_scope and self._name_counts[family] < in_all:
            names.add(name)
            self._name_counts[family] += 1
        return name in names

    def _keep_as_slow(self, section: LogSection, request: LoggedRequest) -> None:
        if len(section.slowest) == _SLOWEST_COUNT:
            *_, fastest = heapq.heappop(section.slowest)
            self._size_of_slowest -= fastest.size()
        room = max(_MAX_SIZE_OF_SLOWEST - self._size_of_slowest, _PARTS_OF_SHORTENED_REQUEST)
        if request.size() > room:
            request = request.with_largest_parts(_PARTS_OF_SHORTENED_REQUEST)
            section.has_shortened_requests = True
        self._size_of_slowest += request.size()
        heapq.heappush(section.slowest, (request.total, next(self._countdown), request))


def _estimate_waits(request: LoggedRequest, latest_server_wait: float) -> SecondsByPart:
    """Return the waits before the app of a request whose wait at the server was not measured.

    A busy server measures only some waits, and more of them while they are long. So the estimate
    is the worker's latest wait, and not their mean. A proxy's figure includes that wait.
    """
    if (proxy := request.measures.get(PROXY_WAIT)) is None:
        return {SERVER_QUEUE: latest_server_wait}
    server = min(latest_server_wait, proxy)
    return {SERVER_QUEUE: server, PROXY_QUEUE: proxy - server}
