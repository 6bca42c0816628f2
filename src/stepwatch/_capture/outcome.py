"""The rule for a request's outcome and model, whether HTTP, gRPC or `request()` brought it.

A transport only reports facts. It gives the request's ending as the HTTP status that stands for it:
a whole reply's own status, or else `CANCELLED`, `FAILED` or `TIMED_OUT`.
"""

from .._core.labels import UNKNOWN_MODEL
from .._core.records import Outcome
from .._core.schema import Model
from .errors import CANCELLED
from .runs import StepOwner

_NOT_IMPLEMENTED = 501


class RouteHistory:
    """What the earlier requests to one route, gRPC method or `@request()` function have shown.

    A request that fails before its first step cannot say whose failure it is, so this does.

    Attributes:
        serves_inference: None until one of its requests has succeeded or has run a step.
        step_models: The models that their steps have named. Two are enough to show that it varies.
    """

    __slots__ = ("serves_inference", "step_models")

    def __init__(self, serves_inference: bool | None = None) -> None:
        self.serves_inference = serves_inference
        self.step_models: set[Model] = set()


class RequestFacts(StepOwner):
    """The part of a `Request` that decides its outcome and its model.

    Attributes:
        status: The status of its reply, once that has begun.
        inference: Whether it counts for a model. Any step or wait makes it so, when it ends.
        failed: Whether the app has called `mark_failed`.
        model: The model that the app has named, which is trusted.
        client_model: The model that the client has named, in the URL or in the body.
    """

    __slots__ = ("status", "inference", "failed", "model", "client_model")

    status: int | None
    inference: bool
    failed: bool
    model: Model | None
    client_model: Model | None

    def settle(self, ending: int, history: RouteHistory | None) -> Outcome:
        """Return its outcome, and decide whether it counts for a model, and for which.

        `history` is its route's, which learns from it. A request that reached no route has none.
        """
        outcome: Outcome
        if self.failed or ending >= 500:
            outcome = "error"
        elif ending < 400:
            outcome = "ok"
        else:
            outcome = "cancelled" if ending == CANCELLED else "client_error"

        if self.first_step_at is not None:
            self.inference = True
        if history is None:
            return outcome
        if self.inference:
            history.serves_inference = True
        elif history.serves_inference is not None:
            self.inference = history.serves_inference
        elif outcome == "error":
            # The route's kind is not known yet. A model that has failed from the start must show.
            self.inference = ending != _NOT_IMPLEMENTED
        elif ending < 300:
            history.serves_inference = False

        if self.step_model:
            if len(history.step_models) < 2:
                history.step_models.add(self.step_model)
        elif outcome != "ok" and not self.client_model and len(history.step_models) == 1:
            self.step_model = min(history.step_models)  # It did not get as far as that step.
        return outcome

    def known_model(self) -> Model:
        """Return the first that is known of the app's, the schema's, the client's and a step's.

        A client's model counts only once the app has answered it with a 2xx status.
        """
        labeler = self.pipeline.labeler
        model = self.model or labeler.model
        if model is None and (model := self.client_model) and model not in labeler.trusted_models:
            if 200 <= (self.status or 0) < 300:
                labeler.trust(model)
            else:
                model = labeler.trusted_part(model)
        return model or self.step_model or UNKNOWN_MODEL

    def model_awaits_trust(self) -> bool:
        """Tell whether its client has named a new model, which the reply has yet to confirm."""
        trusted = self.pipeline.labeler.trusted_models
        return bool(self.status is None and self.client_model and self.client_model not in trusted)
