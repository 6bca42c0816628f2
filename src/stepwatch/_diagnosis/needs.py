"""Works out, from a snapshot alone, how much of each resource a request is using."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from .internals import ANYIO_POOL
from .profile import Shares, Use, Uses
from .snapshot import BUSY_CPU_RATE, Pool, RequestSnapshot, Snapshot, TaskSnapshot, ThreadSnapshot

# The other causes are waits for other requests, which would end if the resource had more slots.
_OWN_CAUSES = ("running", "blocked", "awaiting", "unknown", "gc")
_OFF_CORE_CAUSES = ("blocked", "cpu_wait", "unknown")


def own_share(shares: Shares) -> float:
    return sum(share for blame, share in shares if blame.cause in _OWN_CAUSES)


def gil_holders(snapshot: Snapshot) -> dict[int, float]:
    """Return the chance, for each thread, that it held the GIL when the sampler woke."""
    if not snapshot.gil_was_held:
        return {}
    for state in ("wants_gil", "runnable"):  # It may have gone on into native code since.
        rates = {
            ident: thread.scheduling.cpu_rate + 1e-6
            for ident, thread in snapshot.threads.items()
            if thread.scheduling.state == state
        }
        if rates:
            return {ident: rate / sum(rates.values()) for ident, rate in rates.items()}
    return {}


def thread_uses(snapshot: Snapshot, threads: Mapping[int, Shares]) -> dict[int, Uses]:
    """Return the slots that each thread occupies, given how its time divides among causes."""
    holders = gil_holders(snapshot)
    # Native threads work for whichever Python threads are computing, such as those in torch.
    rates = [each.scheduling.cpu_rate for each in snapshot.threads.values()]
    has_native_work = snapshot.native_cpu_rate > BUSY_CPU_RATE / 5
    cores_each = 1 + has_native_work * snapshot.native_cpu_rate / max(sum(rates), BUSY_CPU_RATE)

    def uses(ident: int, thread: ThreadSnapshot) -> Iterator[tuple[Use, float]]:
        shares, location = threads[ident], thread.location
        running = sum(share for blame, share in shares if blame.cause in ("running", "gc"))
        on_a_core = 1 - thread.scheduling.core_wait_share
        yield Use("cpu", location=location), running * cores_each
        yield Use("gil", location=location), holders.get(ident, 0.0) * on_a_core
        if ident in snapshot.loops:
            yield Use("event_loop", location=location), own_share(shares)
        elif thread.pool is not None:
            name = thread.pool if isinstance(thread.pool, str) else "executor"
            share = 0.0 if thread.waiting.site else own_share(shares)
            yield Use("thread_pool", name, thread.pool_slots, location), share

    return {ident: list(uses(ident, thread)) for ident, thread in snapshot.threads.items()}


def request_uses(
    snapshot: Snapshot, request: RequestSnapshot, shares: Shares, threads: Mapping[int, Uses]
) -> Uses:
    """Return the slots that a request occupies. `shares` is how its own time divides."""
    uses = [
        (use, amount / (len(snapshot.threads[ident].work.requests) or 1))  # A batch is shared.
        for ident in request.threads
        for use, amount in threads[ident]
    ]
    if not request.threads:  # A job has anyio's slot from before it starts until after it ends.
        uses += [
            (Use("thread_pool", ANYIO_POOL, task.anyio_slots, task.location), own_share(shares))
            for task in request.tasks
            if task.anyio_slots
        ]
    parts: list[TaskSnapshot | ThreadSnapshot] = [
        *request.tasks,
        *(snapshot.threads[ident] for ident in request.threads),
    ]
    for site in (site for part in parts for site in part.holds if site != part.waiting.site):
        if resource := snapshot.resources.get(site):
            name = f"{resource.file}:{resource.line}"
            uses += [
                (Use(resource.kind, name, resource.slots, blame.location), share)
                for blame, share in shares
                if blame.cause in _OWN_CAUSES
            ]
    return uses


def process_uses(snapshot: Snapshot, threads: Mapping[int, Shares]) -> dict[Use, float]:
    """Return the occupied slots of the resources that all of a process's code shares.

    Unlike a request's need, this includes time spent waiting for a core. A server that its
    neighbours leave no core for is full, however little CPU time it gets.
    """

    def on_loop(ident: int) -> float:
        # The CPU clock also counts work that is too brief for any snapshot to see.
        shares = () if snapshot.loops[ident].is_polling else threads[ident]
        off_core = sum(share for blame, share in shares if blame.cause in _OFF_CORE_CAUSES)
        return snapshot.threads[ident].scheduling.cpu_rate + off_core

    return {
        Use("event_loop"): max(map(on_loop, snapshot.loops), default=0.0),
        Use("gil"): float(snapshot.gil_was_held),
        Use("cpu"): snapshot.process_cpu_rate,
        **_busy_pool_threads(snapshot),
    }


def _busy_pool_threads(snapshot: Snapshot) -> dict[Use, float]:
    """Pools have no names, so they go by their kind and size. Of two alike, the fuller counts."""
    by_pool: defaultdict[tuple[Pool, int], float] = defaultdict(float)
    for request in snapshot.requests.values():
        for thread in (snapshot.threads[ident] for ident in request.threads):
            if thread.pool is not None and thread.pool_slots:
                sharers = len(thread.work.requests) or 1
                by_pool[thread.pool, thread.pool_slots] += snapshot.groups / sharers
    fullest: dict[Use, float] = {}
    for (pool, slots), busy in by_pool.items():
        use = Use("thread_pool", f"{pool if isinstance(pool, str) else 'executor'}-{slots}", slots)
        fullest[use] = max(busy, fullest.get(use, 0.0))
    return fullest
