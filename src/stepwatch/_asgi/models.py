"""Which requests are inference requests, and which model a client asks for."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qs

from .._core.schema import DEFAULT_VERSION, MAX_VALUE_LENGTH, Model

MAX_PATH_LENGTH = 2048

_NAME, _VERSION = "(?P<model_name>[^/]+)", "(?P<model_version>[^/]+)"
_IN_BODY = re.compile(
    r"/v1/(completions|chat/completions|embeddings|rerank|timeseries/forecast)/?$"
)
KNOWN_ROUTES = (
    re.compile(rf"/v1/models/{_NAME}:(predict|explain)/?$"),
    re.compile(rf"/v2/models/{_NAME}(/versions/{_VERSION})?/(infer|explain|generate(_stream)?)/?$"),
    # In Cog's API, `/predictions/<id>/cancel` ends a job, and is no inference request.
    re.compile(rf"/(predictions|explanations)/(?![^/]+/cancel/?$){_NAME}(/{_VERSION})?"),
    re.compile(rf"/models/{_NAME}/invoke/?$"),
    re.compile(r"/invocations/?$"),
    _IN_BODY,
)
# One search that rules out most other paths, since an app may get a new one with each request.
_may_be_known = re.compile(r"/(?:v1/|v2/|predictions/|explanations/|models/|invocations)").search


def match(patterns: Iterable[re.Pattern[str]], path: str) -> tuple[bool, Model | None, str]:
    """Return whether a path is on an inference route, and the model that it names.

    The third value is where else the client may name a model: "body", "query" or "".
    """
    if len(path) <= MAX_PATH_LENGTH and (patterns is not KNOWN_ROUTES or _may_be_known(path)):
        for pattern in patterns:
            if found := pattern.search(path):
                groups = found.groupdict()
                if name := groups.get("model_name"):
                    return True, valid_model(name, groups.get("model_version")), ""
                if _IN_BODY.search(path):
                    return True, None, "body"
                return True, None, "query" if path.rstrip("/").endswith("/invocations") else ""
    return False, None, ""


def from_query(query: bytes) -> Model | None:
    fields = parse_qs(query[:MAX_PATH_LENGTH].decode("latin-1"))
    return valid_model(fields.get("model_name", [None])[0])


def valid_model(name: object, version: str | None = None) -> Model | None:
    model = name, version or DEFAULT_VERSION
    if all(
        isinstance(s, str) and 0 < len(s) <= MAX_VALUE_LENGTH and s.isprintable() for s in model
    ):
        return str(name), model[1]
    return None
