"""Looks at a recorder's open requests: how old they are, where they are, and which are stuck."""

from collections import deque
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

from .._capture.request import Request
from .._core.pipeline import Pipeline
from .._core.schema import Model
from .._diagnosis.profile import Blame, Charge

STUCK_SECONDS = 5.0  # No request is stuck sooner.
_TIMES_USUAL = 4
# With no usual time to go by, a request that computes may be loading a model, and an idle stream
# may be about to send a keep-alive. Both get this long.
_PATIENT_SECONDS = 60.0
_REMEMBERED_DURATIONS = 100
_MAX_HISTORIES = 500  # Pairs of route and model. Each takes about 4 kB.
_MAX_GROUPS = 50

_WAITS = "awaiting", "blocked", "contention", "thread_pool", "queue"
_UNKNOWN = Blame("unknown")
_share = itemgetter(1)


@dataclass
class OpenGroup:
    """Open requests to one route and model that are at one line, and are all stuck or all not.

    Attributes:
        route: None until diagnosis has seen the request.
        usual_seconds: What nine in ten of the latest successful requests like them stayed under.
        blame, request_id, quiet_seconds: Those of the one that has been quiet for longest.
        involves_loop: Whether that one holds the event loop, or waits for it.
    """

    route: str | None
    model: Model | None
    is_stuck: bool
    usual_seconds: float | None
    count: int = 0
    oldest_seconds: float = 0.0
    quiet_seconds: float = -1.0
    blame: Blame = _UNKNOWN
    request_id: str = ""
    involves_loop: bool = False

    def as_json(self) -> dict[str, Any]:
        frame, resource = self.blame.location.frame, self.blame.resource
        return {
            "route": self.route,
            "model": self.model,
            "stuck": self.is_stuck,
            "usual_seconds": self.usual_seconds,
            "count": self.count,
            "oldest_seconds": self.oldest_seconds,
            "quiet_seconds": self.quiet_seconds,
            "request_id": self.request_id,
            "cause": self.blame.cause,
            "step": self.blame.step,
            **(frame._asdict() if frame else {}),
            "stack": self.blame.location.stack,
            "resource": resource and resource._asdict(),
        }

    def warning(self) -> str:
        """Return a sentence that names the code, and then its stack as in a traceback."""
        location = self.blame.location
        verb = "made no progress" if self.usual_seconds is None else "been stuck"
        text = f"Request {self.request_id} has {verb} for {self.quiet_seconds:,.0f} s"
        text += f" (route {self.route!r})" if self.route else ""
        text += f". The cause is {self.blame.cause!r}"
        if frame := location.frame:
            text += f", in {frame.function} ({frame.file}:{frame.line})"
        if self.count > 1:
            text += f". It is one of {self.count:,} at that line"
        if self.usual_seconds is None:
            text += ". No such request has succeeded yet, so it may be stuck, or only long"
        stack = (f'\n  File "{f.file}", line {f.line}, in {f.function}' for f in location.stack)
        return f"{text}.{''.join(stack)}"


class OpenRequests:
    """Follows requests from one look to the next.

    A request is *quiet* while no byte of its body or its reply moves and it reports no token. It is
    *stuck* once it has been quiet for far longer than its route and model usually take.

    Nothing is kept for a request but numbers, by its `id`. So none is kept alive, and thousands of
    open streams add nothing to the garbage collector's count.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._progress: dict[int, int] = {}
        self._progressed_at: dict[int, float] = {}
        self._durations: dict[tuple[str, str], deque[float]] = {}

    def learn(self, route: str, model_name: str, seconds: float) -> None:
        """Note how long a successful request took."""
        histories, key = self._durations, (route, model_name)
        histories[key] = histories.pop(key, deque(maxlen=_REMEMBERED_DURATIONS))
        histories[key].append(seconds)
        if len(histories) > _MAX_HISTORIES:
            del histories[next(iter(histories))]  # The one that was added to longest ago.

    def look(self) -> float:
        """Return how long the quietest request has been quiet, of those that it saw before."""
        before, progressed_before = self._progress, self._progressed_at
        self._progress, self._progressed_at = progress, progressed_at = {}, {}
        now, longest = None, 0.0
        for request in self._pipeline.open_requests.copy():
            key, tokens = id(request), request.stream.tokens if request.stream else 0
            progress[key] = moved = request.request_bytes + request.reply_bytes + tokens
            if key in before or request.reply_bytes or tokens:
                now = self._pipeline.clock() if now is None else now
                if moved != before.get(key):
                    progressed_at[key] = now
                elif key in progressed_before:
                    progressed_at[key] = progressed_before[key]
                if not _may_idle(request):
                    longest = max(longest, now - self._quiet_since(request, now))
        return longest

    def groups(self) -> list[OpenGroup]:
        """Return the open requests in groups: the stuck ones first, and then the oldest."""
        if not (requests := self._pipeline.open_requests.copy()):
            return []
        now, own_model = self._pipeline.clock(), self._pipeline.labeler.model
        trusted = self._pipeline.labeler.trusted_models
        usual_seconds = cache(self._usual_seconds)
        groups: dict[object, OpenGroup] = {}
        for request in requests:
            profile = request.profile
            route, charge = (profile.route, profile.latest) if profile else (None, None)
            named = request.client_model if request.client_model in trusted else None
            model = request.model or own_model or named or request.step_model
            model_name, _ = model or request.client_model or (None, None)
            usual = usual_seconds(route, model_name)
            quiet, blame = max(now - self._quiet_since(request, now), 0.0), _main_blame(charge)
            if quiet >= STUCK_SECONDS and profile and blame.cause not in _WAITS:
                # The latest snapshot may have caught a request that polls just as it woke.
                blame = profile.heaviest() or blame
            is_stuck = quiet >= _seconds_until_stuck(request, usual, blame)

            key = route, model, is_stuck, blame.cause, blame.location.frame
            if key not in groups and len(groups) >= _MAX_GROUPS:
                route = model = usual = None
                key, blame = (None, None, is_stuck, _UNKNOWN.cause, None), _UNKNOWN
            if (group := groups.get(key)) is None:
                group = groups[key] = OpenGroup(route, model, is_stuck, usual)
            group.count += 1
            group.oldest_seconds = max(group.oldest_seconds, now - _started_at(request, now))
            if quiet > group.quiet_seconds:
                group.quiet_seconds, group.blame = quiet, blame
                group.request_id = request.request_id
                group.involves_loop = blame.cause == "event_loop" or bool(
                    charge and charge.is_on_loop
                )
        return sorted(groups.values(), key=lambda each: (not each.is_stuck, -each.oldest_seconds))

    def _quiet_since(self, request: Request, now: float) -> float:
        # A request that has ended may have had the same `id`. Its progress predates this start.
        started_at = _started_at(request, now)
        return max(started_at, self._progressed_at.get(id(request), started_at))

    def _usual_seconds(self, route: str | None, model_name: str | None) -> float | None:
        """Where the model or the route is not known yet, return the longest that it could be."""
        p90s = (
            sorted(durations)[len(durations) * 9 // 10]
            for (its_route, its_model), durations in self._durations.items()
            # A route that serves no inference has no model in its records.
            if route in (None, its_route) and (model_name in (None, its_model) or not its_model)
        )
        return max(p90s, default=None)


def _started_at(request: Request, now: float) -> float:
    return getattr(request, "started_at", now)  # A request is open a moment before it has one.


def _may_idle(request: Request) -> bool:
    """Tell whether it is a stream that does no model's work, such as a feed of events."""
    is_a_feed = not request.inference or request.method == "GET"  # The launcher counts any route.
    return bool(request.status) and is_a_feed and request.first_step_at is None


def _seconds_until_stuck(request: Request, usual: float | None, blame: Blame) -> float:
    if usual is None:
        is_streaming = request.status or request.stream
        return STUCK_SECONDS if blame.cause in _WAITS and not is_streaming else _PATIENT_SECONDS
    return max(_TIMES_USUAL * usual, STUCK_SECONDS)


def _main_blame(charge: Charge | None) -> Blame:
    return max(charge.shares, key=_share)[0] if charge and charge.shares else _UNKNOWN
