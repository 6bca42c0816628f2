"""The sentences for capacity, a target, and each fix."""

from ..findings.capacity import ALONE_SHARE, Capacity, TargetRate
from ..findings.fixes import Fix, FixKind
from ..formatting import duration, number, percent, pluralize
from ..model.needs import POOLS, Resource
from .terms import ACTIVITY_WORDS, POOL_NOUNS, capitalized, function, place, pool

_LIGHT_UTILIZATION, _FULL_UTILIZATION = 0.5, 0.7
_CHEAPER_MODEL = "batch requests, or use a smaller or quantised model"
_FEWER_REQUESTS = (
    "send more inputs in each request, since the server and the framework take most of the CPU time"
)


def rate(per_second: float) -> str:
    """Format an estimate, which has two significant digits at best."""
    return number(float(f"{per_second:.2g}"))


def requests(per_second: float) -> str:
    return f"{rate(per_second)} request{'' if rate(per_second) == '1' else 's'} a second"


def resource(found: Resource, capacity: Capacity) -> str:
    setup = capacity.load.demand.setup
    workers = pluralize(setup.workers, "worker")
    if found.kind == "cpu":
        return f"its {number(setup.cores)} core{'' if setup.cores == 1 else 's'}"
    if found.kind not in POOLS:
        return f"the {'GIL' if found.kind == 'gil' else 'event loop'} of {workers}"
    return _pool(found) + (f" in each of {workers}" if setup.workers > 1 else "")


def _pool(found: Resource) -> str:
    if found.name == "batcher":
        return "the batcher"
    if found.kind == "thread_pool":
        size = f" of {found.size:,}" if found.size else ""
        return f"{'anyio' if found.name == 'anyio' else 'an executor'}'s pool{size} threads"
    where = f" at {found.name}" if ":" in (found.name or "") else ""
    return f"the {pool(found.kind, found.size)}{where}"


def capacity(found: Capacity) -> str:
    served, most = found.requests_per_second, found.max_requests_per_second
    sentences = []
    if found.overloaded:
        sentences.append("The server is overloaded: requests arrive faster than they end.")
    if most is None or found.bound is None:
        now = f"It serves {requests(served)}. " if served else ""
        unknown = "Its capacity is unknown, because requests wait for something of unknown size."
        return " ".join([*sentences, now + unknown])
    who = "It" if found.load.replicas == 1 else f"With {found.load.replicas} replicas it"
    limit = resource(found.bound.resource, found)
    if served:
        sentences.append(
            f"{who} serves {requests(served)} and can take about {rate(most)}, so it "
            f"is {percent(found.utilization)} utilised."
        )
    else:
        sentences.append(f"{who} can take about {requests(most)}.")
    where = f", mostly in {function(found.code)}" if found.code and found.code.function else ""
    sentences.append(f"The limit is {limit}{where}.")
    if found.share < ALONE_SHARE:
        sentences.append("That is for today's mix with the server's other requests.")
    if found.load.demand.setup.uses_gpu:
        sentences.append("The GPU's own limit is not measured, and may be lower.")
    if found.bound.resource.name == "batcher":
        sentences.append("It can take more if its batches can grow.")
    elif (found.utilization or 0.0) < _LIGHT_UTILIZATION:
        sentences.append(
            "From light traffic that is a ceiling: a lock or a service for which nobody has yet "
            "waited may give out first."
        )
    return " ".join(sentences)


def target(found: TargetRate, capacity: Capacity) -> str:
    goal = f"{found.target.statistic} under {duration(found.target.seconds)}"
    if found.requests_per_second is None:
        return f"No rate keeps {goal}: requests take longer than that with no queue at all."
    text = f"For {goal}, it can take {rate(found.requests_per_second)} random arrivals a second."
    if found.peak_requests_per_second and found.replicas_for_peak:
        text += (
            f" The peak of {rate(found.peak_requests_per_second)} takes "
            f"{pluralize(found.replicas_for_peak, 'replica')}, and three times that takes "
            f"{found.replicas_for_three_times_peak:,}."
        )
    if capacity.load.own_times is None:
        text += (
            " This takes all requests to be alike, since this source does not show how they vary."
        )
    return text


def fix(found: Fix, capacity: Capacity | None) -> str:
    """Return the change, and then what it is expected to give."""
    now = capacity.max_requests_per_second if capacity else None
    if capacity and capacity.load.demand.setup.uses_gpu and found.kind.action != "do_less":
        return f"{_change(found, capacity)} The gain depends on how much more the GPU can take."
    if found.kind is FixKind.WORKERS and not found.gain:
        return f"{_change(found, capacity)} The gain depends on how evenly they share the clients."
    if not (found.gain and now):
        return _change(found, capacity)
    gain = f"about {requests(found.gain * now)}, against {rate(now)} now"
    return f"{_change(found, capacity)} That would serve {gain}."


def ranked(rank: int, sentence: str) -> str:
    return f"{'To take more' if rank == 1 else 'Another fix'}: {sentence}"


def plot_caption(found: Capacity) -> str:
    return (
        "Simulated latency at each rate of random arrivals, up to the capacity of about "
        f"{rate(found.max_requests_per_second or 0.0)} requests a second."
    )


def _change(found: Fix, capacity: Capacity | None) -> str:
    name = f"`{found.code.function}`" if found.code and found.code.function else "that code"
    # Seconds are of the server's mean request, which is this model's only if it is alone.
    is_alone = capacity and capacity.share >= ALONE_SHARE
    time = duration(found.seconds) if found.seconds and is_alone else "time"
    # The function may be the `async def` itself, which cannot go to a thread, so name the call.
    where = place(found.code.file, found.code.line) if found.code else ""
    call = f"the call at {where}, in {name}," if where else name
    match found.kind:
        case FixKind.THREAD:
            return (
                f"Move {call} to a thread with `asyncio.to_thread`: it releases the GIL for "
                f"{percent(1 - (found.gil_share or 0.0))} of its time."
            )
        case FixKind.THREAD_FOR_SHORT_REQUESTS:
            return (
                f"Moving {call} to a thread adds no capacity, but lets short "
                "requests past long ones."
            )
        case FixKind.THREAD_FOR_BACKGROUND_CODE:
            return f"Move {call} to a thread or, if it is pure Python, to another process."
        case FixKind.WORKERS:
            return _workers(found, name, time)
        case FixKind.RAISE_LIMIT if found.resource:
            to = f" to {found.count:,}" if found.count else ""
            guarded = (
                "" if found.resource.kind == "thread_pool" else ", if what it guards can take it"
            )
            return f"Raise {_pool(found.resource)}{to}{guarded}."
        case FixKind.OWN_POOL:
            return f"Give {name} a thread pool of its own, so that other routes do not wait for it."
        case FixKind.FEWER_THREADS:
            return (
                f"Each call uses {found.count} native threads, and several run at once. Use one, "
                "with OMP_NUM_THREADS=1, `torch.set_num_threads(1)` or ONNX Runtime's "
                "`intra_op_num_threads`."
            )
        case FixKind.MORE_CORES if capacity:
            replicas = 2 * capacity.load.replicas
            return f"Run {replicas} replicas, or double both the cores and the workers."
        case FixKind.RAISE_QUOTA if capacity:
            load = capacity.load
            return (
                f"Raise the container's CPU limit of {number(load.demand.setup.cores)}: it was "
                f"throttled in {percent(load.throttled_share)} of the kernel's periods."
            )
        case FixKind.AWAY_FROM_RIVALS if capacity:
            used, allowed = capacity.load.cores_used or 0.0, capacity.load.demand.setup.cores
            return (
                f"Other processes take the cores: this server gets {used:.1f} of "
                f"{number(allowed)}. Move them away, or add cores."
            )
        case FixKind.HOLD_LESS if found.resource and capacity:
            held = resource(found.resource, capacity)
            return f"Make {name} quicker, or hold {held} more briefly."
        case FixKind.LARGER_BATCHES:
            return f"Give the batcher larger batches, or make {name} quicker."
        case FixKind.LESS_OVERHEAD if found.activity:
            return ACTIVITY_WORDS[found.activity].advice
    is_full = capacity and (capacity.utilization or 1.0) >= _FULL_UTILIZATION
    cores = "The cores are full" if is_full else "The cores will be the limit"
    less_work = _FEWER_REQUESTS if found.kind is FixKind.FEWER_REQUESTS else _CHEAPER_MODEL
    return f"{cores}, so only less work or more cores will help: {less_work}."


def _workers(found: Fix, name: str, time: str) -> str:
    advice = f"Run {found.count} workers"
    if found.resource and found.resource.kind in ("lock", "semaphore", "connection_pool"):
        own = "batcher" if found.resource.name == "batcher" else POOL_NOUNS[found.resource.kind]
        return f"{advice}, each with its own {own}, if what is behind it can take that."
    if found.gil_share is None:
        return f"{advice}, if there is memory for a copy of the model in each."
    threads = (
        "a thread" if found.resource and found.resource.kind == "event_loop" else "more threads"
    )
    return (
        f"{capitalized(name)} holds the GIL for {percent(found.gil_share)} of its {time}, "
        f"so {threads} will not help. {advice}."
    )
