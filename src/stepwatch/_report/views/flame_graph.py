"""Lays out the stacks of some requests as a flame graph, with callers above what they call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..formatting import duration, pluralize
from ..model.causes import LoggedCause, StackFrame
from ..model.request import LoggedRequest
from ..wording import notes, terms
from .document import Figure, FlameBox, FlameGraph, SpanBar

_MIN_WIDTH = 0.005  # Narrower boxes are left out, which also bounds their number.
_MAX_DEPTH = 24  # Of a deeper stack, the innermost frames are drawn.


class _TimedStack(NamedTuple):
    """Its first frame is the cause, so that each cause's stacks hang from a box of their own."""

    cause: str
    seconds: float
    frames: list[StackFrame]


def flame_graph(requests: Sequence[LoggedRequest]) -> Figure | None:
    """Return None if no cause of these requests has code behind it."""
    stacks = [_timed_stack(entry) for request in requests for entry in request.causes or ()]
    whole = sum(stack.seconds for stack in stacks)
    boxes = list(_lay_out(stacks, 0, 0.0, whole)) if whole else []
    if not any(box.depth for box in boxes):
        return None
    heading = f"The stacks of the {pluralize(len(requests), 'slowest request')}"
    return Figure(heading, [FlameGraph(boxes)], notes.FLAME_GRAPH)


def _timed_stack(entry: LoggedCause) -> _TimedStack:
    site, frames = entry.site, list(entry.stack[-_MAX_DEPTH:])
    if not frames and site.function:
        frames = [(site.function, site.file or "", site.line)]
    return _TimedStack(site.cause, entry.seconds, [(site.cause, "", None), *frames])


def _lay_out(
    stacks: list[_TimedStack], depth: int, left: float, whole: float
) -> Iterator[FlameBox]:
    functions: defaultdict[tuple[str, str], list[_TimedStack]] = defaultdict(list)
    for stack in stacks:
        if depth < len(stack.frames):
            functions[stack.frames[depth][:2]].append(stack)
    for group in sorted(functions.values(), key=lambda group: -sum(each.seconds for each in group)):
        seconds = sum(stack.seconds for stack in group)
        if seconds / whole < _MIN_WIDTH:
            break
        heaviest = max(group, key=lambda stack: stack.seconds)
        name, file, line = heaviest.frames[depth]
        label = f"{name} ({terms.place(file, line)})" if file else name
        title = f"{label}: about {duration(seconds)}"
        yield FlameBox(label, depth, SpanBar(left, seconds / whole, heaviest.cause, title))
        yield from _lay_out(group, depth + 1, left, whole)
        left += seconds / whole
