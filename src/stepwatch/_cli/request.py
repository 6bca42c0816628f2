"""One logged request, and how its time divides so that no moment counts twice."""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

BODY, BEFORE, QUEUE, OUTSIDE = "(reading body)", "(before steps)", "(queue)", "(outside steps)"
WORKER = "(in the worker)"  # all that TorchServe's frontend knows of a handler
LONGEST = 1e6  # seconds; a longer time is taken for a damaged line
_SLACK = 1e-8  # Logged times are rounded to nanoseconds.

Run = tuple[str, str | None, float, float, bool]  # name, parent, start, seconds, in a batch
Times = dict[str, float]


class Span(NamedTuple):
    name: str
    seconds: float
    start: float | None = None
    depth: int = 0


@dataclass(slots=True)
class Request:
    id: str
    model: tuple[str, str]
    outcome: str | None
    total: float
    times: Times
    """Each part's duration, with whatever ran inside it."""
    own: Times
    """Each part's share of `total`. They add up to `total + excess`."""
    runs: list[Run] | None = None
    excess: float = 0.0
    """Time that is counted twice, because the log does not tell what overlapped."""
    hidden_queue: float = 0.0
    """Queue time that is left in the steps, because the log does not tell in which."""

    def settle(self, body: float | None, before: float | None, queue: float | None) -> "Request":
        """Add the parts that are not steps. Raises ValueError if any time is impossible."""
        times, own = self.times, self.own
        rest = self.total - sum(own.values()) - (body or 0.0) - (before or 0.0)
        if queue is not None:
            times[QUEUE] = queue
            if -_SLACK <= rest < queue - _SLACK:  # So the wait was inside a step.
                batched = {run[0] for run in self.runs or () if run[4]}  # They begin after it.
                holders = [n for n in own if own[n] >= queue - rest - _SLACK and n not in batched]
                if len(holders) == 1:
                    inside = min(queue, own[holders[0]])
                    own[holders[0]] -= inside
                    rest += inside
                else:
                    self.hidden_queue, queue = queue - rest, max(rest, 0.0)
            own[QUEUE] = queue
            rest -= queue
        if body:
            times[BODY] = own[BODY] = body
        if before is not None:
            times[BEFORE] = own[BEFORE] = before
        if rest >= -_SLACK:
            times[OUTSIDE] = own[OUTSIDE] = rest if rest > _SLACK else 0.0
        else:
            self.excess = -rest
        return self.checked()

    def checked(self) -> "Request":
        for seconds in (self.total, *self.times.values()):
            if not 0.0 <= seconds < LONGEST:
                raise ValueError(seconds)
        return self

    def spans(self) -> list[Span]:
        """Return a waterfall's bars. A bar has a start only if the log tells it."""
        times = self.times
        if self.runs is None:
            return [Span(name, times[name]) for name in sorted(times, key=position)]
        body = times.get(BODY, 0.0)
        spans = [Span(n, times[n], at) for n, at in ((BODY, 0.0), (BEFORE, body)) if n in times]
        idle_since, gaps = body + times.get(BEFORE, 0.0), []
        depths: dict[str | None, int] = {}
        unlisted = {name: times[name] for name in times if name not in (BODY, BEFORE, QUEUE)}
        for name, parent, start, seconds, _ in self.runs:
            depths[name] = depths.get(parent, -1) + 1
            spans.append(Span(name, seconds, start, depths[name]))
            unlisted[name] -= seconds
            if start - idle_since >= times.get(QUEUE, LONGEST) - _SLACK:
                gaps.append((len(spans) - 1, idle_since))
            idle_since = max(idle_since, start + seconds)
        if QUEUE in times:  # A wait has no logged start, but often fits before only one step.
            at, since = gaps[0] if len(gaps) == 1 else (len(spans), None)
            spans.insert(at, Span(QUEUE, times[QUEUE], since))
        return spans + [Span(name, left) for name, left in unlisted.items() if left > 1e-6]


def position(name: str) -> int:
    """Order parts as a request meets them. Steps are 0."""
    return {BODY: -3, BEFORE: -2, QUEUE: -1, WORKER: 1, OUTSIDE: 2}.get(name, 0)


def divide(runs: list[Run], unlisted: Times) -> tuple[Times, Times]:
    """Return each step's duration, and its own time. `runs` are in order of their start."""
    times: Times = {}
    own: Times = {}
    ends: dict[str | None, float] = {}
    in_turn = True
    for name, parent, start, seconds, _ in runs:
        if not (0.0 <= start < LONGEST and seconds >= 0.0):
            raise ValueError(name)
        if start < ends.get(parent, 0.0) - _SLACK:
            in_turn = False
        ends[parent] = start + seconds
        if parent is None:
            times[name] = times.get(name, 0.0) + seconds
            own[name] = own.get(name, 0.0) + seconds
        elif parent == name:
            times.setdefault(name, 0.0)
        else:
            times[name] = times.get(name, 0.0) + seconds
            own[name] = own.get(name, 0.0) + seconds
            own[parent] = own.get(parent, 0.0) - seconds
    if unlisted:  # They are taken to have the parent that their listed runs have.
        parents = {run[0]: run[1] for run in runs}
        for name, seconds in unlisted.items():
            times[name] = times.get(name, 0.0) + seconds
            own[name] = own.get(name, 0.0) + seconds
            if (parent := parents.get(name)) is not None:
                own[parent] = own.get(parent, 0.0) - seconds
    if in_turn and (not own or min(own.values()) >= -_SLACK):
        return times, own
    return times, dict(times) if unlisted else _sweep(runs)


def _sweep(runs: list[Run]) -> Times:
    """Give each moment to the innermost steps that were running, in equal parts."""
    events = []
    for at, (name, parent, start, seconds, batched) in enumerate(runs):
        if batched and parent is None:  # It ran elsewhere, while the step around it only waited.
            around = [run[0] for run in runs[:at] if run[2] + run[3] >= start + seconds - _SLACK]
            parent = around[-1] if around else None
        events += [(start, 1, name, parent), (start + seconds, -1, name, parent)]
    events.sort(key=itemgetter(0))
    own: Times = {}
    innermost: dict[str, int] = {}  # open runs of a name, less the open runs inside them
    last = 0.0
    for now, change, name, parent in events:
        if now > last and (running := [n for n, count in innermost.items() if count > 0]):
            part = (now - last) / len(running)
            for each in running:
                own[each] = own.get(each, 0.0) + part
        last = now
        innermost[name] = innermost.get(name, 0) + change
        if parent is not None:
            innermost[parent] = innermost.get(parent, 0) - change
    return own
