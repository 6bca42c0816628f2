"""The one place that chooses a scrape's format, from the request's `Accept` header."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder

from .family import MetricList

OPENMETRICS = "application/openmetrics-text"
_PROTOBUF = "application/vnd.google.protobuf"
_PROTOBUF_TYPE = f"{_PROTOBUF}; proto=io.prometheus.client.MetricFamily; encoding=delimited"


@dataclass(frozen=True)
class Format:
    """One of prometheus-client's writers, with its way of escaping names.

    It has none for protobuf. There, `encode` gives text with the names that the scrape will have.
    """

    content_type: str
    _encoder: Callable[[Any], bytes] = field(compare=False)
    has_exponential_buckets: bool = False

    def encode(self, metrics: Iterable[Metric]) -> bytes:
        return self._encoder(MetricList(metrics))

    @property
    def is_openmetrics(self) -> bool:
        return self.content_type.startswith(OPENMETRICS)

    @property
    def is_protobuf(self) -> bool:
        return self.content_type.startswith(_PROTOBUF)

    @property
    def has_utf8_names(self) -> bool:
        return "allow-utf-8" in self.content_type

    @property
    def is_plain_text(self) -> bool:
        """Whether `Family.text` writes it. The `dots` escaping changes even names like `a_b`."""
        return self.content_type.startswith("text/plain") and "dots" not in self.content_type


def choose_format(
    accept: str | None, *, openmetrics: bool, protobuf: bool = False, host: str | None = None
) -> Format:
    """Return the format that the client likes best, or else the classic text format.

    prometheus-client ignores q-values, so it is offered the client's choices one at a time.
    """
    choices = preferences(accept)
    if _may_be_kserves_sidecar(host):
        choices = [(kind, each) for kind, each in choices if _is_classic_text(kind, each)]
    for media_type, parameters in choices:
        version = parameters.get("version", "")
        wanted = media_type, parameters.get("proto"), parameters.get("encoding")
        if protobuf and wanted == (_PROTOBUF, "io.prometheus.client.metricfamily", "delimited"):
            # Prometheus 3 says only in its text choices that it takes any name.
            utf8 = any(each.get("escaping") == "allow-utf-8" for _, each in choices)
            escaping = "; escaping=allow-utf-8" * utf8
            text = _format(f"text/plain;version=1.0.0{escaping}")
            return Format(_PROTOBUF_TYPE + escaping, text._encoder, has_exponential_buckets=True)
        if media_type == OPENMETRICS:
            # For a later version, prometheus-client would write 1.0.0 under that version's name.
            if not openmetrics or version not in ("", "0.0.1", "1.0.0"):
                continue
            version = "1.0.0"
        elif media_type not in ("text/plain", "text/*", "*/*"):
            continue
        escaping = parameters.get("escaping", "")
        chosen = _format(f"{media_type};version={version};escaping={escaping}")
        comments = chosen.is_plain_text and parameters.get("exponential") == "1"
        return replace(chosen, has_exponential_buckets=comments)
    return _format("")


def _may_be_kserves_sidecar(host: str | None) -> bool:
    """Tell whether a scrape with this `Host` header may come through KServe's sidecar.

    The sidecar passes on Prometheus's `Accept` and `User-Agent`, but parses only the classic text
    format, and answers 200 when that fails. It runs only under Knative, which sets K_REVISION, and
    it always asks `localhost`.
    """
    return "K_REVISION" in os.environ and (host or "").partition(":")[0] == "localhost"


def _is_classic_text(media_type: str, parameters: dict[str, str]) -> bool:
    return media_type == "text/plain" and parameters.get("version", "0.0.4") == "0.0.4"


def _format(choice: str) -> Format:
    encoder, content_type = choose_encoder(choice)
    return Format(content_type, encoder)


def preferences(header: str | None) -> list[tuple[str, dict[str, str]]]:
    """Return what an `Accept` or `Accept-Encoding` header accepts, best first, with parameters."""
    choices = []
    for choice in "".join((header or "").lower().replace('"', "").split()).split(","):
        name, *pairs = choice.split(";")
        parameters = dict(pair.partition("=")[::2] for pair in pairs)
        try:
            quality = float(parameters.get("q", 1))
        except ValueError:
            continue
        if quality > 0:
            choices.append((quality, name, parameters))
    choices.sort(key=lambda choice: -choice[0])
    return [(name, parameters) for _, name, parameters in choices]
