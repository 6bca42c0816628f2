"""What exporters are given. Read-only, in seconds, and later releases only add fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

Outcome = Literal["ok", "client_error", "error", "cancelled"]
Unlisted = tuple[tuple[str, tuple[str, ...], float], ...]  # name, parents, seconds


class Labels(dict[str, str]):
    """A read-only dict, shared by all records that have these labels."""

    __slots__ = ("key",)

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.key = tuple(self.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A record's labels are read-only. Copy them with dict().")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


class _Labelled:
    __slots__ = ()
    labels: Labels

    @property
    def model_name(self) -> str:
        return self.labels["model_name"]

    @property
    def model_version(self) -> str:
        return self.labels["model_version"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepRecord(_Labelled):
    """One run of a step."""

    name: str
    duration: float
    labels: Labels
    start: float | None = None
    """Since the request arrived. None outside a request."""
    parents: tuple[str, ...] = ()
    """The steps that it ran inside, outermost first. At most the innermost 32."""
    error_type: str | None = None
    request_id: str | None = None
    trace_id: str | None = None
    batch: tuple[str, ...] = ()
    """The ids of the requests that it ran for, if it ran in a batch."""
    shared: bool = False
    """True if the run is counted elsewhere: by another request of its batch, or when it ends."""

    @property
    def parent(self) -> str | None:
        return self.parents[-1] if self.parents else None


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestRecord(_Labelled):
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
    """None, with an empty method and route, if it did not come through ASGI."""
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
    """From arrival to a stream's first non-empty chunk."""
    tokens: int | None = None
    time_per_token: float | None = None
    trace_id: str | None = None
    _unlisted: Unlisted = field(default=(), repr=False)


def legacy_times(record: RequestRecord) -> tuple[float, float]:
    """Return TorchServe's inference latency, and the queue time that is part of it."""
    latency = record.duration - record.body_read
    queue = (record.before_steps or 0.0) + (record.queue or 0.0)
    return latency, queue if queue < latency else latency
