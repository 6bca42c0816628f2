"""Why requests took their time. docs/diagnosis.md defines the causes.

Logs and scrapes are both reduced to `Evidence`, from which `verdict` makes a `Verdict`.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

UNKNOWN = "unknown"
ACTIVITIES = {
    "proxy_queue": "waiting in a proxy",
    "server_queue": "waiting for the server to call the app",
    "event_loop": "waiting for the event loop",
    "thread_pool": "waiting for a thread",
    "queue": "waiting in a declared queue",
    "gc": "paused by the garbage collector",
    "cpu_wait": "waiting for a core",
    "gil": "waiting for the interpreter lock",
    "running": "running",
    "blocked": "in a blocking call",
    "awaiting": "awaiting I/O or a timer",
    UNKNOWN: "on something that the samples missed",
}
"""Each cause, with the words that follow "time is spent"."""

OWN_CAUSES = ("running", "blocked", "awaiting")  # The request's own work. The others are waits.
BEFORE_APP = ("proxy_queue", "server_queue")  # These are measured. The others are sampled.

MATERIAL_SHARE, MATERIAL_SECONDS = 0.3, 0.005  # A wait matters if it reaches both.
STALL_SECONDS = 1.0  # One hold of the loop that is this long may be a model loading.
HOW_TO_DIAGNOSE = "turn diagnosis on, with diagnose=True or STEPWATCH_DIAGNOSE=1"

Frame = tuple[str, str, int | None]
"""A function, its file and a line."""


class Blame(NamedTuple):
    """A cause and the code behind it. None is unknown, and the route "" is no request."""

    cause: str
    step: str | None = None
    route: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    generation: int | None = None

    @property
    def distinct_step(self) -> str | None:
        """The step, unless it has the function's name, as `encode` has `Model.encode`'s."""
        is_same = self.function and self.step in (self.function, self.function.rpartition(".")[2])
        return None if is_same else self.step

    def place(self) -> str:
        """Return text such as "model.py:41", or "" if the file is unknown."""
        return f"{self.file}:{self.line}" if self.file and self.line else self.file or ""

    def describe(self) -> str:
        """Return the code in a few words, for a table."""
        if self.generation is not None:
            return f"generation {self.generation}"
        function = self.function and self.function + (f" ({self.place()})" if self.file else "")
        route = "no request" if self.route == "" else self.route
        return ", ".join(filter(None, [route, self.distinct_step, function]))


class LoggedCause(NamedTuple):
    """One entry of a JSON line's `causes`."""

    cause: str
    seconds: float
    blame: Blame
    """Its cause is the root: `event_loop` for time in `server_queue` while the loop was held."""
    during: str | None = None
    stack: tuple[Frame, ...] = ()

    def label(self) -> str:
        root = self.blame.cause
        return root if root == self.cause else f"{self.cause}, for {root}"


class Culprit(NamedTuple):
    """The code with most of a cause's time, and whether it has enough of it to be blamed alone."""

    blame: Blame
    dominates: bool
    share: float = 1.0
    """How much of the cause's time is in that function and step."""


@dataclass
class Split:
    """How the mean request of some group divides among root causes, in seconds."""

    causes: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    code: defaultdict[Blame, float] = field(default_factory=lambda: defaultdict(float))
    """The same time, as far as the code behind it is known."""

    @property
    def total(self) -> float:
        return sum(self.causes.values())

    def largest_first(self) -> list[tuple[str, float]]:
        return sorted(((c, s) for c, s in self.causes.items() if s > 0), key=lambda each: -each[1])

    def growth_over(self, typical: "Split") -> "Split":
        """Return what this group has more of than a typical one."""
        growth = Split()
        for cause, seconds in self.causes.items():
            growth.causes[cause] = max(seconds - typical.causes.get(cause, 0.0), 0.0)
        for blame, seconds in self.code.items():
            growth.code[blame] = max(seconds - typical.code.get(blame, 0.0), 0.0)
        return growth

    def culprit(self, cause: str) -> Culprit:
        """Return the heaviest function behind a cause, at its heaviest line."""
        entries = {b: s for b, s in self.code.items() if b.cause == cause and s > 0}
        functions: defaultdict[object, float] = defaultdict(float)
        for blame, seconds in entries.items():
            functions[blame.function, blame.file] += seconds
        enough = 0.3 * self.causes.get(cause, 0.0)
        best = max(
            entries,
            key=lambda blame: (functions[blame.function, blame.file], entries[blame]),
            default=Blame(cause),
        )
        here = sum(
            s for b, s in entries.items() if (b.step, b.function) == (best.step, best.function)
        )
        share = here / (self.causes.get(cause) or 1.0)
        if best.function:
            in_step = sum(
                s for blame, s in entries.items() if best.step and blame.step == best.step
            )
            return Culprit(best, max(functions[best.function, best.file], in_step) >= enough, share)
        if entries.get(best, 0) >= enough:
            return Culprit(best, True, share)
        return Culprit(Blame(cause), False)


@dataclass
class Evidence:
    """What one of Stepwatch's own sources tells of why a model's requests took their time."""

    requests: int
    """How many requests the figures rest on."""
    loop_lag: float = 0.0
    """How long the event loop was held while the mean request was in the app."""
    app_seconds: float = 0.0
    has_lag: bool = True
    """False for latency lines, and for the JSON lines of release 0.1.0."""
    tail_growth: float = 0.0
    """How much longer the slowest requests were in the app than typical ones."""
    tail_loop_lag: float = 0.0
    """How much longer the loop was held during them."""
    split: Split | None = None
    """None with diagnosis off."""
    typical_and_slowest: tuple[Split, Split] | None = None
    too_few_samples: bool = False
    own_loop_hold: float = 0.0
    """How long the mean request held the loop itself."""
    hold_by_route: dict[str, float] = field(default_factory=dict)
    """The same for each route in the logs, which may be another model's."""
    hold_by_step: dict[str, float] = field(default_factory=dict)
    """The same for one run of each step in a scrape."""
    hold_seconds: float = 0.0
    """In a scrape, the length of the mean hold of the loop."""
    collector_holds_loop: bool = False
    waiting_for_threads: bool = False
    warm_up_requests: int = 0
    """How many requests are left out, because they met a stall at the start of a log."""
    rare_stalls: int = 0
    """The number of stalls, if a few of unknown age explain the lag."""

    @property
    def loop_was_held(self) -> bool:
        return is_material(self.loop_lag, self.app_seconds)


class Verdict(NamedTuple):
    """The answer to "why is it slow?". `blame` and `share` are None if the data cannot tell."""

    sentence: str
    blame: Blame | None = None
    share: float | None = None
    alarm: bool = False
    """Whether a wait holds requests up, as opposed to their own work."""

    @property
    def cause(self) -> str | None:
        return self.blame.cause if self.blame else None


def is_material(wait: float, total: float) -> bool:
    """Tell whether a wait matters to a request that takes `total` seconds."""
    return wait >= max(MATERIAL_SHARE * total, MATERIAL_SECONDS)
