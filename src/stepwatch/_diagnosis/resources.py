"""Reads, from a stack, which resource or which other code it waits for, and what it holds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType

from .._core.records import ResourceRecord
from . import internals
from .blocks import Names, blocks_of
from .frames import Function, Locator
from .internals import ANYIO_THREAD_CALL, Stack, Subject, TaskReference
from .libraries import ACQUIRES, HAND_OVERS, THREADS_WAIT_IN, Acquire
from .snapshot import Site, Waiting

_MAX_RESOURCES = 32
_WAITS_BETWEEN_SIZE_READS = 16  # After that many waits, each of which is read.
_AGREEING_COUNTS = 2 / 3
_WRAPPER_METHODS = ("__enter__", "__aenter__", "acquire")
_C_LOCK = Acquire("lock")  # `threading.Lock` and `RLock` have no frame of their own.

_blocks_of = lru_cache(maxsize=1000)(blocks_of)


@dataclass
class _Known:
    """A resource for which some request has waited.

    Attributes:
        is_global: The line reaches it through no local variable, so it is always the same object.
        object_ids: Of the first two objects for which requests have waited at that line.
        stored_size: What the object itself says. A plain semaphore does not remember its size.
        holder_counts: How often each number of holders was seen while it was full.
    """

    resource: ResourceRecord
    is_global: bool
    waits: int = 0
    object_ids: set[int] = field(default_factory=set)
    stored_size: int | None = None
    holder_counts: Counter[int] = field(default_factory=Counter)


class KnownResources:
    """Remembers the resources for which requests have waited. Only those are ever visible.

    For each snapshot, read its threads and tasks and `note_holds` of each. Then `count_holders`.
    """

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self._known: dict[Site, _Known] = {}
        self._holders: defaultdict[Site, list[Subject]] = defaultdict(list)

    def resources(self) -> dict[Site, ResourceRecord]:
        return {site: known.resource for site, known in self._known.items()}

    def read_task(self, task: TaskReference, stack: Stack) -> Waiting:
        """Describe the wait of a suspended task."""
        if not (called := self._called_by_app(stack)):
            return Waiting(is_for_apps_future=True)
        return self._slot_wait(task, stack, called) or _hand_over(task, stack, called)

    def read_thread(self, thread: int, stack: Stack, is_in_futex: Callable[[], bool]) -> Waiting:
        """Describe the wait of a sleeping thread."""
        if called := self._called_by_app(stack):
            wait = called[0].key == THREADS_WAIT_IN and self._slot_wait(thread, stack, called)
            return wait or _hand_over(thread, stack, called)
        if stack and stack[0][1] in _blocks_of(stack[0][0]).entered and is_in_futex():
            return Waiting(self._note_wait(thread, stack, 0, 0, _C_LOCK))
        return Waiting()

    def may_acquire(self, stack: Stack) -> bool:
        return any(self._locator.function(code).key in ACQUIRES for code, _ in stack)

    def held_in(self, stack: Stack) -> frozenset[Site]:
        """Return the known resources whose block, or whose very line, a stack is in."""
        return frozenset(self._known.keys() & self._sites_in(stack) if self._known else ())

    def note_holds(self, subject: Subject, holds: frozenset[Site], waiting: Waiting) -> None:
        for site in holds:
            if site != waiting.site:
                self._holders[site].append(subject)

    def count_holders(self, full: Iterable[Site]) -> None:
        """Learn the sizes of semaphores that are full, and whose holders were all noted."""
        holders_of, self._holders = self._holders, defaultdict(list)
        for site in self._known.keys() & full:
            known, holders = self._known[site], holders_of[site]
            if known.resource.kind != "semaphore" or known.stored_size or len(known.object_ids) > 1:
                continue
            if not known.is_global:
                # Some may hold another semaphore, such as another model's. Only a task can tell.
                tasks = [each for each in holders if not isinstance(each, int)]
                if len(tasks) < len(holders):
                    continue
                holders = [each for each in tasks if known.object_ids & internals.ids_at_hand(each)]
            known.holder_counts[len(holders)] += 1
            self._update_size(known)

    def _called_by_app(self, stack: Stack) -> list[Function]:
        """Return the functions inside the app's innermost frame, innermost first."""
        functions = (self._locator.function(code) for code, _ in stack)
        return list(takewhile(lambda each: not self._locator.is_apps(each), functions))

    def _slot_wait(self, subject: Subject, stack: Stack, called: list[Function]) -> Waiting | None:
        """Find a function that waits for a slot. The outermost wins: a pool may use a lock."""
        if len(called) == len(stack):  # There is no line of the app's to name.
            return None
        is_direct = all(map(_is_transparent, called))
        for at in reversed(range(len(called))):
            acquire = ACQUIRES.get(called[at].key)
            if acquire is None or not (is_direct or acquire.kind == "connection_pool"):
                continue
            if not acquire.waits_in or (at and called[at - 1].name in acquire.waits_in):
                return Waiting(self._note_wait(subject, stack, at, len(called), acquire))
        return None

    def _sites_in(self, stack: Stack) -> Iterator[Site]:
        for code, line in stack:
            if self._locator.is_apps(self._locator.function(code)):
                yield _site_at(code, line)
                for names in _blocks_of(code).around.get(line or 0, ()):
                    yield _site_of(code, names)

    def _note_wait(
        self, subject: Subject, stack: Stack, acquire_at: int, app_at: int, acquire: Acquire
    ) -> Site:
        code, line = stack[self._waiting_frame(stack, app_at)]
        site = _site_at(code, line)
        known = self._known.get(site) or self._add(site, code, line, acquire)
        is_due = max(known.waits - _WAITS_BETWEEN_SIZE_READS, 0) % _WAITS_BETWEEN_SIZE_READS == 0
        known.waits += 1
        if acquire.kind != "lock" and is_due:
            owners = (each for each, _ in stack if each.co_qualname == acquire.size_from)
            owner = next(owners, stack[acquire_at][0])
            object_id, *limits = internals.variables(subject, owner, acquire.size_paths)
            if object_id and len(known.object_ids) < 2:
                known.object_ids.add(object_id)
                known.stored_size = acquire.size(*limits)
                self._update_size(known)
        return site

    def _add(self, site: Site, code: CodeType, line: int | None, acquire: Acquire) -> _Known:
        if len(self._known) >= _MAX_RESOURCES:
            del self._known[next(iter(self._known))]
        function, slots = self._locator.function(code), 1 if acquire.kind == "lock" else None
        resource = ResourceRecord(acquire.kind, slots, function.name, function.file, line)
        names = _blocks_of(code).entered.get(line or 0)
        variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._known[site] = _Known(resource, is_global=bool(names and variables.isdisjoint(names)))
        return self._known[site]

    def _update_size(self, known: _Known) -> None:
        # One line may serve several resources, such as one for each model. It then has no size.
        slots = (known.stored_size or self._counted(known)) if len(known.object_ids) < 2 else None
        known.resource = known.resource._replace(slots=slots)

    def _counted(self, known: _Known) -> int | None:
        """Return the usual number of holders, unless some are in blocks that we do not know of."""
        sharing = sum(bool(known.object_ids & each.object_ids) for each in self._known.values())
        if sharing > 1 or not known.holder_counts:
            return None
        [(holders, times)] = known.holder_counts.most_common(1)
        is_usual = times >= _AGREEING_COUNTS * known.holder_counts.total()
        return holders if holders and is_usual else None

    def _waiting_frame(self, stack: Stack, at: int) -> int:
        """Go outward past a context manager of the app's. Its holders' stacks will not show it."""
        functions = [self._locator.function(code) for code, _ in stack]
        for outer in range(at + 1, len(stack)):
            if self._locator.is_apps(functions[outer]):
                if not any(each.name in _WRAPPER_METHODS for each in functions[at:outer]):
                    break
                at = outer
            elif not _is_transparent(functions[outer]):  # A framework entered it, as a dependency.
                break
        return at


def _is_transparent(function: Function) -> bool:
    """Tell whether a wait inside this function is still on an object that its caller chose.

    A library's own lock is not: an HTTP/2 client's streams queue at one while the server is slow.
    """
    if function.key[0] == "anyio":
        return function.name != ANYIO_THREAD_CALL
    return function.kind in ("standard", "ours")


def _hand_over(subject: Subject, stack: Stack, called: list[Function]) -> Waiting:
    """Find the queue or the event, if any, through which other code will end this wait."""
    is_direct = len(called) < len(stack) and all(map(_is_transparent, called))
    for (code, _), function in zip(stack, called[:2], strict=False):
        # A library may wrap a queue, as Hugging Face's streamers do.
        if function.key in HAND_OVERS and (is_direct or function.name == "get"):
            return Waiting(object_id=internals.variables(subject, code, ())[0])
    return Waiting()


def _site_at(code: CodeType, line: int | None) -> Site:
    names = _blocks_of(code).entered.get(line or 0)
    return _site_of(code, names) if names else (code.co_filename, line)


def _site_of(code: CodeType, names: Names) -> Site:
    """`self.lock` means one lock in all the methods of a class, and another in the next class."""
    class_name = code.co_qualname.partition(".")[0] if "self" in names else None
    return code.co_filename, (class_name, names)
