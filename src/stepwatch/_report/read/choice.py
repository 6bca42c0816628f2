"""Chooses what gets a section: which of several formats, and which routes that have no model."""

from collections.abc import Mapping

from ..._asgi.paths import is_health_check
from ..model.causes import MATERIAL_SECONDS
from ..model.notes import Caveat, Note
from ..model.traffic import Traffic

NEARLY_AS_MANY = 0.9
_MIN_ROUTE_SHARE = 0.05  # Of the time of all requests.


def choose_format(
    counts: Mapping[str, int], *, note_equal_counts: bool = True
) -> tuple[str, list[Note]]:
    """Choose one of several formats that may each have logged the same requests.

    The choice is the first that has at least 90% as many requests as any other.

    Args:
        counts: One model's requests by the format's name, from the most detailed format on.
        note_equal_counts: Whether to mention a format that has as many requests as the chosen one.

    Returns:
        The chosen format's name, and notes on what the others held.
    """
    enough = NEARLY_AS_MANY * max(counts.values())
    chosen = next(name for name, count in counts.items() if count >= enough)
    return chosen, [
        Caveat.OTHER_SOURCE_LEFT_OUT(requests=count, source=name)
        for name, count in counts.items()
        if count and name != chosen and (note_equal_counts or count != counts[chosen])
    ]


def worth_showing(routes: list[Traffic], models: list[Traffic]) -> list[Traffic]:
    """Return those groups of requests with no model that deserve a section beside `models`.

    With no models, that is all but quick health checks.
    """
    whole = sum(traffic.seconds for traffic in (*routes, *models))
    shown = []
    for traffic in routes:
        in_app = traffic.loop.app_seconds if traffic.loop else 0.0
        if is_health_check(traffic.route or "") and in_app < 2 * MATERIAL_SECONDS:
            continue
        is_cheap = traffic.mean < MATERIAL_SECONDS
        if not models or (traffic.seconds > _MIN_ROUTE_SHARE * whole and not is_cheap):
            shown.append(traffic)
    return shown
