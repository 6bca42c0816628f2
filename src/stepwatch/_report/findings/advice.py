"""Chooses the advice for the code behind a cause."""

from enum import Enum, auto
from typing import NamedTuple

from ..model.causes import Culprit
from ..model.traffic import CauseEvidence

HELD_BY_OTHERS = ("event_loop", "thread_pool", "gil")
"""The causes whose code is not the request's own, but that which holds what it waits for."""

_LONG_HOLD_SECONDS = 0.01  # Far more than a server and a framework need for one request.
# FastAPI runs these on the loop even for a plain `def`, so the usual advice would not help.
_FASTAPI_ENCODERS = ("jsonable_encoder", "serialize_response")


class Remedy(Enum):
    USUAL = auto()
    """That of the cause."""
    MOVE_SEVERAL_FUNCTIONS = auto()
    ADD_WORKERS = auto()
    MOVE_BACKGROUND_CODE = auto()
    ENCODE_IN_THREAD = auto()


class MeanLoopHold(NamedTuple):
    """How long some code holds the event loop on average, for a request or else for a call."""

    seconds: float
    is_per_request: bool


def loop_hold(culprit: Culprit, evidence: CauseEvidence) -> MeanLoopHold | None:
    site = culprit.site
    if site.cause != "event_loop":
        return None
    if seconds := evidence.hold_by_route.get(site.route or ""):
        return MeanLoopHold(seconds, is_per_request=True)
    seconds = evidence.hold_by_step.get(site.step or "")
    return MeanLoopHold(seconds, is_per_request=False) if seconds else None


def choose_remedy(culprit: Culprit, hold: MeanLoopHold | None = None) -> Remedy:
    site = culprit.site
    if site.cause not in HELD_BY_OTHERS or not site.names_code:
        return Remedy.USUAL
    if not culprit.dominates:
        is_long = site.route and hold and hold.seconds >= _LONG_HOLD_SECONDS
        return Remedy.MOVE_SEVERAL_FUNCTIONS if is_long else Remedy.ADD_WORKERS
    if site.cause == "event_loop" and site.route == "":
        return Remedy.MOVE_BACKGROUND_CODE
    if site.cause == "event_loop" and site.function in _FASTAPI_ENCODERS:
        return Remedy.ENCODE_IN_THREAD
    return Remedy.USUAL
