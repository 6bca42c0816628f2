"""What `stepwatch.auto` and `stepwatch run` add to each recorder, the app's own included.

They are set before the app is imported, so this file imports nothing else of ours.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._core.exporters import Exporter


class Additions:
    def __init__(self) -> None:
        self.diagnose = False
        self.model_name: str | None = None  # For a recorder that names no model.
        # JSON logs. Each path has the function that makes its exporter.
        self.logs: dict[Path, Callable[[Path], Exporter]] = {}


additions = Additions()


def flag(variable: str, text: str) -> bool:
    """Return what the text of a variable such as STEPWATCH_DIAGNOSE means. Empty is off."""
    text = text.strip().lower()
    if text not in ("1", "true", "yes", "on", "", "0", "false", "no", "off"):
        raise ValueError(f"{variable} is {text!r}. Set it to 1 or 0.")
    return text in ("1", "true", "yes", "on")
