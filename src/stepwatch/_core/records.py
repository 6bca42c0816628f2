"""What exporters are given. Records are read-only and in seconds, and only ever gain fields."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

_V = TypeVar("_V")

Outcome = Literal["ok", "client_error", "error", "cancelled"]
"""How a request ended: with a whole reply, a 4xx reply, a failure, or because its client left."""

UnlistedSteps = tuple[tuple[str, tuple[str, ...], float], ...]
"""The name, the parents and the total seconds of steps that did not fit in a record."""

ShareCorrections = tuple[tuple["Labels", str, float], ...]
"""The labels, the name and the seconds to add to a step's samples, to make them self times."""


class ReadOnlyDict(dict[str, _V]):
    """A dict that cannot be changed. Unlike a mapping proxy, it can be pickled or made JSON."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A record's mappings are read-only. Copy them with dict().")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


class Labels(ReadOnlyDict[str]):
    """A record's label names and values, as a read-only dict.

    It holds `model_name`, `model_version`, `hostname`, and the schema's further labels.

    Attributes:
        key: The values alone, in order, for use as a dict's key.
    """

    __slots__ = ("key",)

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.key = tuple(self.values())


class _Record:
    # `_span` is the span that timed this, if there was one, for OpenTelemetry's exemplars to point
    # to. It is not a field, so that comparing, copying and pickling leave it out.
    __slots__ = ("_span",)
    _span: Any
    labels: Labels

    @property
    def model_name(self) -> str:
        """The `model_name` label."""
        return self.labels["model_name"]

    @property
    def model_version(self) -> str:
        """The `model_version` label."""
        return self.labels["model_version"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepRecord(_Record):
    """One run of a step."""

    name: str
    duration: float
    labels: Labels
    start: float | None = None
    """Since the request arrived. None outside a request."""
    parents: tuple[str, ...] = ()
    """The steps that it ran inside, outermost first. At most the innermost 32."""
    error_type: str | None = None
    """The name of the exception's class, if the step raised."""
    request_id: str | None = None
    trace_id: str | None = None
    batch: tuple[str, ...] = ()
    """The ids of the requests that it ran for, if it ran in a batch."""
    shared: bool = False
    """True if the run is counted elsewhere: by another request of its batch, or by `on_step`."""

    @property
    def parent(self) -> str | None:
        """The name of the innermost step that it ran inside."""
        return self.parents[-1] if self.parents else None


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchRecord(_Record):
    """One `batch` block. Its labels are those that its requests have in common."""

    size: int
    labels: Labels


class Frame(NamedTuple):
    """A place in the code. The file's path starts at the folder that it was imported from."""

    function: str
    file: str
    line: int


Activity = Literal[
    "framework",
    "http_middleware",
    "thread_hops",
    "chunks",
    "compression",
    "encoding",
    "parsing",
    "setup",
    "batcher",
    "future",
    "paused",
]
"""A plain name for what some code does, where its function's name would not tell a user."""


class ResourceRecord(NamedTuple):
    """A lock, a semaphore or a connection pool, with the app's line at which requests wait."""

    kind: str
    slots: int | None
    function: str
    file: str
    line: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class CauseRecord:
    """A part of a request's time, with its cause and the code behind that. None is unknown.

    The code is the request's own for `running`, `blocked`, `awaiting`, `queue` and `cpu_wait`. For
    `event_loop`, `gil`, `thread_pool`, `contention` and `server_queue` it is the code that it
    waited for.
    """

    cause: str
    """One of those, `proxy_queue`, `gc` or `unknown`."""
    seconds: float
    during: str | None = None
    """The request's own step at the time."""
    step: str | None = None
    route: str | None = None
    """Empty for code that serves no HTTP request, such as a background task."""
    function: str | None = None
    file: str | None = None
    line: int | None = None
    generation: int | None = None
    """For `gc`, the generation that was collected."""
    root: str | None = None
    """For `server_queue`, what held the server up: `event_loop`, `gc`, `gil` or `cpu_wait`."""
    stack: tuple[Frame, ...] = ()
    """The calls around the line, outermost first. Only a request's largest causes have them."""
    activity: Activity | None = None
    resource: ResourceRecord | None = None
    """For `contention`, what the request waited for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NeedRecord:
    """An estimate of how long one piece of a request's code occupied one slot of a resource.

    Waits for other requests are left out, so it does not grow with the load.
    """

    kind: str
    """`event_loop`, `gil`, `cpu`, `thread_pool`, `lock`, `semaphore` or `connection_pool`."""
    seconds: float
    name: str | None = None
    """Which pool or lock: `anyio`, `executor`, `batcher`, or the file and line of its waiters."""
    slots: int | None = None
    """Its size in this process. `ServerRecord` has those of the first three kinds."""
    function: str | None = None
    file: str | None = None
    line: int | None = None
    in_app: bool = False
    """Whether that code is the app's own."""
    activity: Activity | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerRecord:
    """The process that served a request. Rates are exact, and are of about the second before."""

    workers: int | None
    """The server's live processes. None if no exporter shares numbers between them."""
    cores: float
    """What they may use together: their affinity, or their container's quota if that is less."""
    native_threads: Mapping[str, int]
    """The threads that `torch`, `openmp` and `openblas` use for one call, where they are loaded."""
    requests_per_second: float | None
    cpu_rate: float | None
    """The CPU seconds a second of all of its threads."""
    loop_cpu_rate: float | None
    """Those of its event loop alone, which include the server's work outside requests."""
    native_cpu_rate: float
    """An estimate of those of its native threads, such as torch's."""
    throttled_share: float
    """The share of the kernel's periods in which the quota ran out."""
    lacks_nodelay: bool
    """Whether it has had a connection without TCP_NODELAY, where replies can wait 40 ms."""
    uses_gpu: bool
    """Whether torch has initialized CUDA."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestRecord(_Record):
    """One finished request."""

    request_id: str
    time: float
    """When it arrived, in Unix time."""
    duration: float
    """From arrival to the last byte."""
    labels: Labels
    outcome: Outcome
    inference: bool
    """False for health checks and the like, whose model labels are empty."""
    method: str = ""
    route: str = ""
    status: int | None = None
    """None, with an empty method and route, for a `request()` block."""
    steps: tuple[StepRecord, ...] = ()
    """In the order in which they started. Only the first 256 to end are listed."""
    step_totals: Mapping[str, float] = field(default_factory=dict)
    """Time by step name, unlisted steps included."""
    steps_span: float | None = None
    """From the first step's start to the last step's end."""
    body_read: float = 0.0
    """From arrival to the end of the request body, if that came before any step or wait."""
    before_steps: float | None = None
    """From `body_read` to the first step or wait."""
    queue: float | None = None
    """The time in declared waits. Where they overlap, it counts once."""
    first_chunk: float | None = None
    """From arrival to a stream's first chunk that is not empty or a keep-alive."""
    tokens: int | None = None
    """The output tokens that the app reported."""
    time_per_token: float | None = None
    """The mean time between output tokens."""
    trace_id: str | None = None
    _unlisted: UnlistedSteps = field(default=(), repr=False)
    # New fields go here, at the end, because a pickle lists the values in this order.
    worker: int | None = field(default=None, compare=False)
    """The id of the process that served it."""
    loop_lag: float | None = field(default=None, compare=False)
    """How long the event loop was held, by any code, while it was open. None if never."""
    proxy_queue: float | None = None
    """Its wait at a proxy, from `request_start_header`. It came before `time`."""
    server_queue: float | None = None
    """Its wait at this host, before the server called the app at `time`. None if unknown."""
    causes: tuple[CauseRecord, ...] | None = None
    """With diagnosis on: the two waits, and then estimates that add up to `duration`.

    A request that was too short for any sample has no estimates.
    """
    sample_weight: float = 0.0
    """How many requests its estimates stand for. Multiply them by this before adding them up."""
    loop_held: float | None = None
    """An estimate of how long its own code held the event loop."""
    _share_corrections: ShareCorrections = field(default=(), repr=False, compare=False)
    first_token: float | None = field(default=None, compare=False)
    """From arrival to the first `report_tokens`, unless that one report gave the total."""
    request_bytes: int = field(default=0, compare=False)
    """The bytes of the request's body that the app read."""
    reply_bytes: int = field(default=0, compare=False)
    """The bytes of the reply's body that the app sent."""
    values: Mapping[str, float] = field(default_factory=ReadOnlyDict)
    """The numbers that the app gave to `set_values`."""
    needs: tuple[NeedRecord, ...] = field(default=(), compare=False)
    """What it used of each resource. Like its causes, they go with `sample_weight`."""
    server: ServerRecord | None = field(default=None, compare=False)
    """Set where there are estimates."""
    # Where `server_queue` was not measured, the latest one that was.
    _server_queue_estimate: float | None = field(default=None, repr=False, compare=False)


def _unpickle(record: Any, values: list[Any]) -> None:
    """Fill a record in from a pickle, with defaults for the fields that were added since."""
    declared = fields(record)
    for each in declared[len(values) :]:
        make_default = each.default_factory
        values = [*values, each.default if make_default is MISSING else make_default()]
    for each, value in zip(declared, values, strict=False):
        object.__setattr__(record, each.name, value)


for _class in (RequestRecord, StepRecord, CauseRecord):
    _class.__setstate__ = _unpickle  # type: ignore[union-attr]


def _writable(record_class: Any) -> Callable[[], Any]:
    """Return a class with the same slots, whose objects can be filled in and then frozen.

    Fill in every field, and then assign the record's class to `__class__`. That takes a tenth of
    the time of a frozen dataclass's `__init__`, which calls `object.__setattr__` for each field.
    """
    slots = tuple(each.name for each in fields(record_class))
    return type(f"Writable{record_class.__name__}", (_Record,), {"__slots__": slots})


WritableStepRecord, WritableRequestRecord = _writable(StepRecord), _writable(RequestRecord)


def legacy_times(record: RequestRecord) -> tuple[float, float]:
    """Return TorchServe's inference latency, and the queue time that is part of it."""
    latency = record.duration - record.body_read
    queue = (record.before_steps or 0.0) + (record.queue or 0.0)
    return latency, queue if queue < latency else latency
