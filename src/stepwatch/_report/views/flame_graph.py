"""Lays out stacks as a flame graph, with callers above what they call."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..compare.comparison import Comparison
from ..formatting import duration, pluralize
from ..model.causes import CauseSite, StackFrame
from ..model.request import LoggedRequest
from ..model.traffic import Traffic
from ..wording import notes, terms
from .document import Color, Figure, FlameBox, FlameGraph, SpanBar

_MIN_WIDTH = 0.005  # Narrower boxes are left out, which also bounds their number.
_MAX_DEPTH = 24  # Of a deeper stack, the innermost frames are drawn.
_SLOWER, _FASTER = "slower", "faster"  # Classes of page.css.


class _TimedStack(NamedTuple):
    """Its first frame is the cause, so that each cause's stacks hang from a box of their own."""

    frames: list[StackFrame]
    seconds: float
    """Its width."""
    before: float = 0.0
    after: float = 0.0
    has_changed: bool = False
    """Whether its innermost function has clearly changed."""


_Describe = Callable[[list[_TimedStack]], tuple[Color, str]]
"""Returns the color and the figures of the box that some stacks share."""


def flame_graph(requests: Sequence[LoggedRequest]) -> Figure | None:
    """Return None if no cause of these requests has code behind it."""
    stacks = [
        _TimedStack(_frames(entry.site, entry.stack), entry.seconds)
        for request in requests
        for entry in request.causes or ()
    ]
    if not (graph := _graph(stacks, _describe_time)):
        return None
    heading = f"The stacks of the {pluralize(len(requests), 'slowest request')}"
    return Figure(heading, [graph], notes.FLAME_GRAPH)


def _describe_time(stacks: list[_TimedStack]) -> tuple[Color, str]:
    cause = stacks[0].frames[0][0]
    return cause, f"about {duration(sum(stack.seconds for stack in stacks))}"


def differential_flame_graph(comparison: Comparison) -> Figure | None:
    """Draw both sides' stacks in one graph. Return None unless both sides name functions."""
    if not (comparison.functions and (matcher := comparison.matcher)):
        return None
    changed = {each.key for each in comparison.functions if each.change.direction}
    by_path: dict[tuple[str, ...], _TimedStack] = {}
    for is_after, side in enumerate(comparison.sides):
        for site, frames, seconds in _mean_stacks(side.traffic):
            path = tuple(name for name, _, _ in frames)
            earlier = by_path.get(path, _TimedStack(frames, 0.0))
            before = earlier.before + seconds * (not is_after)
            after = earlier.after + seconds * is_after
            # The later side's lines are those that the reader can open.
            has_changed = earlier.has_changed or matcher.key(site) in changed
            by_path[path] = _TimedStack(frames, max(before, after), before, after, has_changed)
    if not (graph := _graph(list(by_path.values()), _describe_change)):
        return None
    legend = [(each, each) for each in (_SLOWER, _FASTER)]
    return Figure("The change in the stacks", [graph], notes.DIFFERENTIAL_FLAME_GRAPH, legend)


def _describe_change(stacks: list[_TimedStack]) -> tuple[Color, str]:
    before, after = sum(each.before for each in stacks), sum(each.after for each in stacks)
    clear_change = sum(each.after - each.before for each in stacks if each.has_changed)
    color = _SLOWER if clear_change > 0 else _FASTER if clear_change < 0 else ""
    return color, f"from about {duration(before)} to {duration(after)}"


def _mean_stacks(traffic: Traffic) -> Iterator[tuple[CauseSite, list[StackFrame], float]]:
    """Divide each site's time in the mean request among the stacks that led to it."""
    by_site: defaultdict[CauseSite, dict[tuple[StackFrame, ...], float]] = defaultdict(dict)
    for (site, stack), seconds in traffic.stacks.items():
        if seconds:
            by_site[site][stack] = seconds
    for site, mean in traffic.causes.mean.by_site.items() if traffic.causes else ():
        stacks = by_site[site] or {(): 1.0}
        scale = mean / sum(stacks.values())
        yield from ((site, _frames(site, stack), each * scale) for stack, each in stacks.items())


def _frames(site: CauseSite, stack: Sequence[StackFrame]) -> list[StackFrame]:
    if not stack and site.function:
        stack = [(site.function, site.file or "", site.line)]
    return [(site.cause, "", None), *stack[-_MAX_DEPTH:]]


def _graph(stacks: list[_TimedStack], describe: _Describe) -> FlameGraph | None:
    whole = sum(stack.seconds for stack in stacks)
    boxes = list(_lay_out(stacks, describe, 0, 0.0, whole)) if whole else []
    return FlameGraph(boxes) if any(box.depth for box in boxes) else None


def _lay_out(
    stacks: list[_TimedStack], describe: _Describe, depth: int, left: float, whole: float
) -> Iterator[FlameBox]:
    functions: defaultdict[tuple[str, str], list[_TimedStack]] = defaultdict(list)
    for stack in stacks:
        if depth < len(stack.frames):
            functions[stack.frames[depth][:2]].append(stack)
    for group in sorted(functions.values(), key=lambda group: -sum(each.seconds for each in group)):
        width = sum(stack.seconds for stack in group) / whole
        if width < _MIN_WIDTH:
            break
        name, file, line = max(group, key=lambda stack: stack.seconds).frames[depth]
        label = f"{name} ({terms.place(file, line)})" if file else name
        color, figures = describe(group)
        yield FlameBox(label, depth, SpanBar(left, width, color, f"{label}: {figures}"))
        yield from _lay_out(group, describe, depth + 1, left, whole)
        left += width
