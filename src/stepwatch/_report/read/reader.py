"""Recognizes each line's format, and hands the line to its parser.

Lines hold text that clients chose, such as model names and request ids, and that text can imitate
any format. So a line belongs to the format that starts first in it, and whatever follows is only
that format's data.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import PARSE_ERRORS, LimitError, NewerFormatError, reason
from ..formatting import pluralize
from ..model.request import LoggedRequest
from ..model.traffic import Traffic
from .kserve import KSERVE_LOG, TIMING_LINE_START, KServeLog
from .log_formats import JSON_LINES, LATENCY_LINES, logged_traffic
from .log_lines import JSON_VERSION, parse_json_line, parse_latency_line
from .request_log import RequestLog
from .scrape import Scrape, is_scrape_line
from .scrape_traffic import scrape_traffic
from .selection import Selection, time_in
from .servers import Servers
from .sources import MAX_LINE_LENGTH
from .torchserve import JOB_LINE_START, TorchServeLogs

# Where Docker, log formatters and log collectors put the text of a line.
_MESSAGE_KEYS = ("log", "message", "msg", "event", "textPayload", "MESSAGE", "Message", "@message")

_find_record = re.compile(r'\{\s*"|requestId:\s|\|#').search  # JSON, latency line, TorchServe
# Matches a prefix that ends inside a named value, such as prompt="... or {'prompt': '...
_find_open_value = re.compile(
    r"""(?<!\w)(\w++)(?:=|':\s)(?:b?"(?:[^"\\]|\\.)*+|b?'(?:[^'\\]|\\.)*+)?\Z"""
).search
# Splits the text before TorchServe's first "|#" into a prefix and `Name.unit:value`.
_split_at_metric = re.compile(r"(.*\[METRICS\]|.*\s|)(.*)").match
# A carriage return ends a line, except inside a scrape's `{label="value"}`, where it is data.
_split_at_carriage_returns = re.compile(
    r'[^\r{]*+\{(?:[\w=, ]|"(?:[^"\\]|\\.)*+")*+[^\r]*+|[^\r]++'
).findall
_find_process = re.compile(r" (\d{1,10}) (?:stepwatch|kserve)\.trace\b").search
_decode_json = json.JSONDecoder().raw_decode


class LineReader:
    """Reads scrapes and logs of any format, mixed in any order.

    Args:
        wanted_id: The id of the requests that `found_requests` is to return.
        selection: The period and the grouping, if any.
    """

    def __init__(self, wanted_id: str | None = None, selection: Selection | None = None) -> None:
        self.line_count = self.skipped_count = self.unreadable_count = 0
        self.servers = Servers()
        self.selection = selection or Selection()
        self._first_unreadable = ""
        self._newer_count = self._newer_version = 0
        self._partial_docker_lines: dict[str, str] = {}  # By stream.
        self._log = RequestLog(wanted_id)
        self._kserve = KServeLog(self._log, self.selection)
        self._torchserve = TorchServeLogs(self._log)

    @property
    def scrape(self) -> Scrape:
        """The traffic in all scrapes."""
        return self.servers.result()[0]

    @property
    def recognized_count(self) -> int:
        """The number of lines that had a known format, whether or not they could be read."""
        return self.line_count - self.skipped_count

    def read(self, source_name: str, lines: Iterable[str | None]) -> None:
        """Read one source's lines. None stands for a line that was too long."""
        for _ in self.read_and_pass_on(source_name, lines):
            pass

    def read_and_pass_on(
        self, source_name: str, lines: Iterable[str | None]
    ) -> Iterator[str | None]:
        """Yield each line for another reader, and read it too."""
        self.servers.start_source(source_name)
        for number, line in enumerate(lines, 1):
            yield line
            self.line_count += 1
            try:
                if line is None:
                    raise LimitError(f"it has over {MAX_LINE_LENGTH:,} characters")
                if not self._read_line(line):
                    self.skipped_count += 1
            except NewerFormatError as error:
                self.unreadable_count += 1
                self._newer_count += 1
                self._newer_version = error.version
            except PARSE_ERRORS as error:
                self.unreadable_count += 1
                if not self._first_unreadable:
                    self._first_unreadable = f"line {number:,} of {source_name}: {reason(error)}"
        self._kserve.flush()

    def warnings(self) -> list[str]:
        """Return what the user should know about the scrapes, and the unreadable lines."""
        warnings = list(self.servers.result()[1])
        if damaged := self.unreadable_count - self._newer_count:
            lines = pluralize(damaged, "line")
            warnings.append(f"{lines} could not be read, first {self._first_unreadable}.")
        if self._newer_count:
            warnings.append(
                f"Left out: {pluralize(self._newer_count, 'JSON line')} of version "
                f"{self._newer_version}, and this release reads version {JSON_VERSION}. "
                "Upgrade stepwatch."
            )
        return warnings

    def _read_line(self, line: str) -> bool:
        """Read a line, and tell whether the report had a use for it."""
        used = False
        for each in _split_at_carriage_returns(line) if "\r" in line[:-2] else (line,):
            if is_scrape_line(each):
                used |= self.servers.read_line(each)
            else:
                used |= self._read_log_line(each)
        return used

    def _read_log_line(self, line: str) -> bool:
        """Read a line's record. Any text before it is a prefix, such as a timestamp.

        Reading goes on after a JSON object, because it may be part of the prefix, or one of
        several in an array.
        """
        used = False
        prefix_start = 0
        while record := _find_record(line, prefix_start):
            prefix = line[prefix_start : record.start()]
            if prefix and _ends_inside_app_value(prefix):
                return used
            if record[0] == "|#":
                return self._read_torchserve_line(prefix, line[record.start() :]) or used
            if record[0][0] != "{":
                return self._read_latency_line(prefix, line[record.end() :]) or used
            try:
                entry, prefix_start = _decode_json(line, record.start())
            except ValueError:
                if '"stepwatch' in line or "preprocess_ms" in line or "|#hostname:" in line:
                    raise
                return used
            if "stepwatch" in entry and ("request_id" in entry or not prefix):
                self._add_json_line(entry)
                used = True
            elif (message := self._wrapped_message(entry)) is not None:
                used |= self._read_line(message)
        # The lines that complete a server's records are looked for last, which saves time.
        rest = line[prefix_start:]
        if "postprocess_ms:" in rest:
            raise ValueError("a latency line without its start")
        if TIMING_LINE_START in rest:
            return ("'time:cpu'" not in rest and self._read_timing_line(rest)) or used
        return ("Waiting" in rest and self._read_job_line(rest)) or used

    def _read_timing_line(self, line: str) -> bool:
        prefix, _, text = line.partition(TIMING_LINE_START)
        if _ends_inside_app_value(prefix):
            return False
        return self._kserve.read_timing_line(text, *_process_and_time(prefix))

    def _read_job_line(self, line: str) -> bool:
        prefix, found, text = " ".join(line.split()).partition(JOB_LINE_START)
        if not found or _ends_inside_app_value(prefix):
            return False
        return self._is_left_out(prefix) or self._torchserve.read_job_line(prefix, text)

    def _is_left_out(self, prefix: str) -> bool:
        """Tell whether the time in a line's prefix is outside the period that was asked for."""
        return self.selection.has_period and not self.selection.takes(time_in(prefix))

    def _add_json_line(self, entry: dict[str, Any]) -> None:
        request, selection = parse_json_line(entry), self.selection
        self._log.warm_up.see(request)
        if selection.takes(request.arrived_at):
            if selection.by is not None:
                request.group = selection.group_of(entry, request.worker)
            self._log.add(JSON_LINES, request)

    def _read_latency_line(self, prefix: str, text: str) -> bool:
        if "preprocess_ms" not in text:  # Other lines may mention a request's id too.
            return False
        request = parse_latency_line(text)
        if prefix:
            request.worker, ended_at = _process_and_time(prefix)
            request.arrived_at = ended_at and ended_at - request.total
        if not request.outcome:
            self._kserve.add_latency_line(request)
        elif self.selection.takes(request.arrived_at):
            self._log.add(LATENCY_LINES, request)
        return True

    def _read_torchserve_line(self, head: str, dimensions: str) -> bool:
        parts = _split_at_metric(head)
        if not parts or "|#hostname:" not in dimensions:
            return False
        prefix, metric = parts.groups()
        return self._is_left_out(prefix) or self._torchserve.read_line(prefix, metric + dimensions)

    def _wrapped_message(self, entry: dict[str, Any]) -> str | None:
        """Return the line that Docker or a JSON log formatter has wrapped in `entry`, if any."""
        key = next((key for key in _MESSAGE_KEYS if isinstance(entry.get(key), str)), None)
        if key is None:
            return None
        text: str = entry[key]
        stream = entry.get("stream")
        if key != "log" or stream not in ("stdout", "stderr"):
            return text
        # Docker splits a line into pieces of 16 kB, and only the last ends with a newline.
        message = self._partial_docker_lines.pop(stream, "") + text
        if text.endswith("\n") or len(text) < 4096:
            return message
        self._partial_docker_lines[stream] = message[:MAX_LINE_LENGTH]
        return ""

    def found_requests(self) -> list[LoggedRequest]:
        """Return the requests with the wanted id, from the most detailed format that has any."""
        self._torchserve.flush()
        sources = [JSON_LINES, LATENCY_LINES, KSERVE_LOG]
        sources += [handler.source for handler in self._torchserve.handlers.values()]
        return next(filter(None, map(self._log.found.get, sources)), [])

    def traffic(self) -> list[Traffic]:
        """Return the traffic of each model in the logs, and of each model in the scrapes."""
        self._torchserve.flush()
        found = logged_traffic(self._log, self._kserve, self._torchserve, self.selection.by)
        found += scrape_traffic(self.scrape)
        return sorted(found, key=lambda each: (not each.inference, each.model, each.group or ()))


class SplitReader(LineReader):
    """Reads the requests before a moment, while `later` reads those from it on.

    Both see every line in one pass, because a pipe cannot be read twice.
    """

    def __init__(self, since: float | None, moment: float, until: float | None) -> None:
        super().__init__(selection=Selection(None, since, moment, "before"))
        self.later = LineReader(selection=Selection(None, moment, until, "after"))

    def read(self, source_name: str, lines: Iterable[str | None]) -> None:
        super().read(source_name, self.later.read_and_pass_on(source_name, lines))


def _process_and_time(prefix: str) -> tuple[str | None, float | None]:
    process = _find_process(prefix)
    return process[1] if process else None, time_in(prefix)


def _ends_inside_app_value(prefix: str) -> bool:
    """Tell whether what follows `prefix` is a value that the app logged, as after `prompt=`."""
    if "=" not in prefix and "'" not in prefix:  # The usual case, and much quicker than the search.
        return False
    value = _find_open_value(prefix)
    return value is not None and value[1] not in _MESSAGE_KEYS
