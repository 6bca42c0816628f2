"""Reads, from a stack, which resource or which other code it waits for, and what it holds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from .._core.records import ResourceRecord
from . import internals
from .blocks import blocks_of
from .frames import Locator, is_plumbing
from .internals import ANYIO_THREAD_CALL, Stack, Subject
from .libraries import ACQUIRES, HAND_OVERS, Acquire
from .snapshot import Site, Waiting

_MAX_RESOURCES = 32
_WAITS_BETWEEN_SIZE_READS = 16
_WRAPPER_METHODS = ("__enter__", "__aenter__", "acquire")
_C_LOCK = Acquire("lock")  # `threading.Lock` and `RLock` have no frame of their own.

_blocks_of = lru_cache(maxsize=1000)(blocks_of)


@dataclass
class _Known:
    """A resource for which some request has waited. `object_ids` are of the first two instances."""

    resource: ResourceRecord
    can_count_holders: bool
    waits: int = 0
    object_ids: set[int] = field(default_factory=set)
    holder_counts: Counter[int] = field(default_factory=Counter)


class KnownResources:
    """Remembers the resources for which requests have waited. Only those are ever visible."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self._known: dict[Site, _Known] = {}

    def resources(self) -> dict[Site, ResourceRecord]:
        return {site: known.resource for site, known in self._known.items()}

    def read(self, subject: Subject, stack: Stack, *, in_futex: bool = False) -> Waiting:
        """Describe the wait of a suspended task or a sleeping thread."""
        functions = [self._locator.function(code) for code, _ in stack]
        app_at = next(
            (at for at, f in enumerate(functions) if self._locator.is_apps(f)), len(stack)
        )
        called = functions[:app_at]
        is_direct = app_at < len(stack) and all(map(is_plumbing, called))
        is_direct &= not any(code.co_name == ANYIO_THREAD_CALL for code, _ in stack[:app_at])
        # The outermost comes first, since a pool may be built on a lock. A library's own lock does
        # not count: an HTTP/2 client's streams, for one, queue at a lock while the server is slow.
        for at in reversed(range(app_at)):
            acquire = ACQUIRES.get(called[at].key)
            if acquire is None or not (is_direct or acquire.kind == "connection_pool"):
                continue
            if not acquire.waits_in or (at and stack[at - 1][0].co_name in acquire.waits_in):
                return Waiting(self._note_wait(subject, stack, at, app_at, acquire))
        if in_futex and app_at == 0 and stack:
            (code, line), blocks = stack[0], _blocks_of(stack[0][0])
            if line in blocks.entered or line in blocks.acquired:
                return Waiting(self._note_wait(subject, stack, 0, 0, _C_LOCK))
        for (code, _), function in reversed([*zip(stack, called[:2], strict=False)]):
            if function.key in HAND_OVERS and (is_direct or function.name == "get"):
                return Waiting(object_id=internals.variables(subject, code, ())[0])
        return Waiting(is_for_apps_future=app_at == 0 and not isinstance(subject, int))

    def held_in(self, stack: Stack) -> frozenset[Site]:
        """Return the known resources whose block, or whose very line, a stack is in."""
        return frozenset(self._known.keys() & self._sites_in(stack) if self._known else ())

    def count_holders(self, site: Site, holders: int) -> None:
        """Learn a semaphore's size, which it does not store, from a moment when it was full."""
        known = self._known.get(site)
        if known and known.can_count_holders and holders:
            known.holder_counts[holders] += 1
            # One block may serve several semaphores, such as one for each model.
            slots = known.holder_counts.most_common(1)[0][0] if len(known.object_ids) < 2 else None
            known.resource = known.resource._replace(slots=slots)

    def _sites_in(self, stack: Stack) -> Iterator[Site]:
        for code, line in stack:
            if self._locator.is_apps(self._locator.function(code)):
                yield _site_at(code, line)
                for names in _blocks_of(code).around.get(line or 0, ()):
                    yield code.co_filename, names

    def _note_wait(
        self, subject: Subject, stack: Stack, acquire_at: int, app_at: int, acquire: Acquire
    ) -> Site:
        code, line = stack[self._waiting_frame(stack, min(app_at, len(stack) - 1))]
        if (known := self._known.get(site := _site_at(code, line))) is None:
            if len(self._known) >= _MAX_RESOURCES:
                del self._known[next(iter(self._known))]
            function, is_lock = self._locator.function(code), acquire.kind == "lock"
            slots, is_block = 1 if is_lock else None, line in _blocks_of(code).entered
            resource = ResourceRecord(acquire.kind, slots, function.name, function.file, line)
            self._known[site] = known = _Known(resource, is_block and not is_lock)
        if acquire.kind != "lock" and known.waits % _WAITS_BETWEEN_SIZE_READS == 0:
            owners = [each for each, _ in stack if each.co_qualname == acquire.size_from]
            owner = owners[0] if owners else stack[acquire_at][0]
            self._read_size(
                known, acquire, *internals.variables(subject, owner, acquire.size_paths)
            )
        known.waits += 1
        return site

    def _read_size(
        self, known: _Known, acquire: Acquire, object_id: int | None, *sizes: Any
    ) -> None:
        if object_id and len(known.object_ids) < 2:
            known.object_ids.add(object_id)
        if slots := acquire.size(*sizes):
            known.resource, known.can_count_holders = known.resource._replace(slots=slots), False

    def _waiting_frame(self, stack: Stack, at: int) -> int:
        """Go outward past a context manager of the app's. Its holders' stacks will not show it."""
        functions = [self._locator.function(code) for code, _ in stack]
        for outer in range(at + 1, len(stack)):
            if self._locator.is_apps(functions[outer]):
                if not any(each.name in _WRAPPER_METHODS for each in functions[at:outer]):
                    break
                at = outer
        return at


def _site_at(code: CodeType, line: int | None) -> Site:
    blocks = _blocks_of(code)
    names = blocks.entered.get(line or 0) or blocks.acquired.get(line or 0)
    return code.co_filename, names or line
