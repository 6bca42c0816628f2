"""What the reader of a report or a comparison must know of its figures. `wording` has the text."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto


class Caveat(Enum):
    """A kind of note. Calling it with the facts that its sentence needs gives a `Note`."""

    # Which requests the figures cover.
    OTHER_SOURCE_LEFT_OUT = auto()
    NOT_GROUPED = auto()
    FOLDED_MODELS = auto()
    FOLDED_GROUPS = auto()
    FOLDED_STEPS = auto()
    SHORTENED_REQUESTS = auto()
    HALVED = auto()
    WARM_UP = auto()
    PARTLY_DIAGNOSED = auto()
    TOO_FEW_FOR_TAIL = auto()
    # Shares.
    PARTS_OVERLAP = auto()
    QUEUE_IN_STEPS = auto()
    BATCHED_STEPS_UNKNOWN = auto()
    BATCHED_STEPS_ESTIMATED = auto()
    # The waits before the app.
    SERVER_WAIT_UNKNOWN = auto()
    SERVER_WAIT_SAMPLED = auto()
    PROXY_WAIT_PARTIAL = auto()
    TOTAL_WITHOUT_PERCENTILES = auto()
    # Stepwatch's scrape.
    NO_TAIL_IN_SCRAPE = auto()
    STEPS_WITHOUT_REQUESTS = auto()
    WAITING_FOR_THREADS = auto()
    LONG_COLLECTIONS = auto()
    # A live server's sample.
    JUDGED_BY_RECENT = auto()
    ONLY_RECENT = auto()
    # KServe and TorchServe.
    KSERVE_ONLY_STEPS = auto()
    KSERVE_PARTLY_TIMED = auto()
    KSERVE_FAILURES = auto()
    KSERVE_SCRAPE = auto()
    TORCHSERVE_SCRAPE = auto()
    LATEST_STEPS = auto()
    TORCHSERVE_ERRORS = auto()
    ONLY_HANDLER = auto()
    ONLY_QUEUE = auto()
    TOTAL_OF_MEANS = auto()
    HANDLER_TIMERS = auto()
    HANDLER_SHOWN_APART = auto()
    SLOWEST_LACK_QUEUE = auto()
    # Comparisons.
    ONLY_STEPS_COMPARED = auto()
    DIFFERENT_EXTENTS = auto()
    WAITS_LEFT_OUT = auto()
    WAIT_MOVED = auto()
    SLOW_SWINGS = auto()
    STEPS_OVERLAP = auto()
    STEPS_OF_ONE_SIDE = auto()
    CAUSES_ON_ONE_SIDE = auto()
    LOOP_NOT_SHOWN = auto()
    ONLY_MEANS = auto()

    def __call__(self, **facts: object) -> "Note":
        return Note(self, facts)


@dataclass(frozen=True)
class Note:
    caveat: Caveat
    facts: Mapping[str, object]


def without_repeats(notes: list[Note]) -> list[Note]:
    return [note for index, note in enumerate(notes) if note not in notes[:index]]
