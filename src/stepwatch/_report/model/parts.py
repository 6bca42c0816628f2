"""The parts that a request's time is divided into. Each is one row of the report.

A part is either one of the app's steps, given by its name, or a `Phase`: time that is not a step.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Phase:
    """A part of a request that is not a step. It equals no step, whatever the step's name."""

    name: str
    kind: str
    """Its `kind` in the JSON output."""
    order: int
    """Its place among the rows. Steps are at 0."""
    subject: str
    """How a sentence refers to it."""
    advice: str
    """What to do when it is the bottleneck, if the verdict does not say."""

    def __str__(self) -> str:
        return self.name


Part = str | Phase

PROXY_QUEUE = Phase(
    "(proxy queue)", kind="proxy_queue", order=-5, subject="the wait in a proxy", advice=""
)
SERVER_QUEUE = Phase(
    "(server queue)", kind="server_queue", order=-4, subject="the wait at the server", advice=""
)
BODY = Phase(
    "(reading body)",
    kind="body",
    order=-3,
    subject="the time until the request body is read",
    advice="It holds the upload, and what the app does before it reads, such as a dependency.",
)
BEFORE_STEPS = Phase(
    "(before steps)",
    kind="before_steps",
    order=-2,
    subject="the time before the first step",
    advice="It holds parsing and the wait for a thread.",
)
QUEUE = Phase(
    "(queue)",
    kind="queue",
    order=-1,
    subject="the queue",
    advice="Add capacity, or speed up what it waits for.",
)
# TorchServe's frontend times its Python worker as a whole.
WORKER = Phase(
    "(in the worker)",
    kind="worker",
    order=1,
    subject="the worker",
    advice="Its model_metrics.log may tell which step.",
)
# By default, TorchServe's worker times the handler as a whole.
HANDLER = Phase(
    "(in the handler)",
    kind="handler",
    order=1,
    subject="the handler",
    advice="To see its steps, set handler: profile: true in the model's YAML, and give the "
    "report ts_log.log.",
)
OUTSIDE_STEPS = Phase(
    "(outside steps)",
    kind="outside",
    order=2,
    subject="the time outside any step",
    advice="",
)


def is_step(part: Part) -> bool:
    return isinstance(part, str)


def order(part: Part) -> int:
    """Return a sort key that lists parts in the order in which a request goes through them."""
    return part.order if isinstance(part, Phase) else 0


def subject(part: Part) -> str:
    """Return the words for a part in a sentence."""
    return part.subject if isinstance(part, Phase) else part
