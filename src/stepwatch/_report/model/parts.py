"""The parts that a request's time is divided into. Each is one row of the report.

A part is either one of the app's steps, given by its name, or a `Phase`: time that is not a step.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Phase:
    """A part of a request that is not a step. It equals no step, whatever the step's name.

    It is no `Enum`, whose hash is too slow for a key that is looked up for each line of a log.
    """

    name: str
    kind: str
    """Its `kind` in the JSON output."""
    order: int
    """Its place among the rows. Steps are at 0."""

    def __str__(self) -> str:
        return self.name


Part = str | Phase

PROXY_QUEUE = Phase("(proxy queue)", "proxy_queue", order=-5)
SERVER_QUEUE = Phase("(server queue)", "server_queue", order=-4)
BODY = Phase("(reading body)", "body", order=-3)
BEFORE_STEPS = Phase("(before steps)", "before_steps", order=-2)
QUEUE = Phase("(queue)", "queue", order=-1)
# TorchServe's frontend times its Python worker as a whole, and by default the worker does the same
# with the handler.
WORKER = Phase("(in the worker)", "worker", order=1)
HANDLER = Phase("(in the handler)", "handler", order=1)
OUTSIDE_STEPS = Phase("(outside steps)", "outside", order=2)

WAITS_BEFORE_APP = (PROXY_QUEUE, SERVER_QUEUE)


def is_step(part: Part) -> bool:
    return isinstance(part, str)


def order(part: Part) -> int:
    """Return a sort key that lists parts in the order in which a request goes through them."""
    return part.order if isinstance(part, Phase) else 0
