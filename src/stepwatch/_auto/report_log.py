"""The log from which `stepwatch run` makes its report."""

from ..exporters import JsonLogExporter
from . import channel


class ReportLog(JsonLogExporter):
    """Sends each request's JSON line through the command's pipe, which is its sink."""

    def _write(self, lines: list[str]) -> None:
        channel.write(self._sink, "".join(lines))
