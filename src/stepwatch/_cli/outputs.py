"""Writes what `report` and `compare` have found, and gives their exit status."""

import json
import sys
from pathlib import Path
from typing import Any

from .._report.compare.limits import LimitCheck
from .._report.errors import CommandError
from .._report.views import page
from .._report.views.document import Document
from .._report.wording.compare import check_reason

_FAILED_STATUS = 3


def check_page_name(path: str | None) -> None:
    # Otherwise `--html *.log` would overwrite the first log.
    if path is not None and not path.lower().endswith((".html", ".htm")):
        raise CommandError(f"--html writes a file, whose name must end in .html, not {path}.")


def write_page(path: str, document: Document) -> None:
    try:
        Path(path).write_text(page.render(document), "utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}.") from None


def print_json(content: dict[str, Any]) -> None:
    json.dump(content, sys.stdout, indent=2)
    print()


def exit_status(checks: list[LimitCheck]) -> int:
    """Return 3 if a limit is passed. Raises CommandError for one that could never have failed."""
    if any(check.result == "failed" for check in checks):
        return _FAILED_STATUS
    judged = {check.limit for check in checks if check.result != "no_data"}
    for check in checks:
        if check.limit not in judged:
            raise CommandError(f"cannot check {check.limit.text}. {check_reason(check)}")
    return 0
