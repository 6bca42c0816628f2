"""Tells which scrapes are of one server. Its counts only grow, so they must not be added up."""

import re
from dataclasses import dataclass, field
from functools import reduce
from itertools import product

from .scrape import Scrape, Series
from .scrape_traffic import scrape_traffic

_MAX_SERVERS = 1000
_MAX_SIZE = 2_000_000  # Of the scrapes that are kept apart, in the units of `Scrape.size`.

_find_hostname = re.compile(r'[{,]\s*hostname="((?:[^"\\]|\\.){0,200})').search
_match_start = re.compile(
    r"\s*(process_start_time_seconds|\w+_created\{[^}]{0,500}\})\s+(\S+)"
).match


@dataclass
class _MarkedScrape:
    """One scrape, and what it shows of its server: the host's name, and when that started."""

    source_name: str
    scrape: Scrape = field(default_factory=Scrape)
    marks: dict[str, str] = field(default_factory=dict)
    first_type_line: str = ""

    def follows(self, earlier: "_MarkedScrape") -> bool:
        """Tell whether this is the same server, with no restart, at the same time or later."""
        shared = self.marks.keys() & earlier.marks.keys()
        is_same = bool(shared) and all(self.marks[each] == earlier.marks[each] for each in shared)
        if not is_same or self.scrape.restarted_since(earlier.scrape):
            return False
        if self.shares_start_with(earlier):
            return True
        # After a restart, the counts can have outgrown the earlier ones, but seldom every bucket.
        now = self.scrape.series
        return all(_has_grown(old, now.get(key, old)) for key, old in earlier.scrape.series.items())

    def shares_start_with(self, other: "_MarkedScrape") -> bool:
        return bool(self.marks.keys() & other.marks.keys() - {"hostname"})


def _has_grown(old: Series, new: Series) -> bool:
    """Tell whether more values could have made the one histogram into the other."""
    if old.bounds != new.bounds or (old.count and old.count == new.count and old.sum != new.sum):
        return False
    added = [0.0, *new.minus(old).bucket_counts]
    return added == sorted(added)


@dataclass
class _ScrapedServer:
    """The earliest and the latest scrape of a server."""

    first: _MarkedScrape
    last: _MarkedScrape

    def take(self, marked: _MarkedScrape) -> bool:
        """Take a scrape if it is of this server, and tell whether it was."""
        if marked.follows(self.last):
            self.last = marked
        elif self.first.follows(marked):
            self.first = marked
        else:
            return marked.follows(self.first) and self.last.follows(marked)
        return True

    def traffic(self) -> tuple[Scrape, str]:
        """Return what the report is to show of the server, and a warning or ""."""
        first, last = self.first, self.last
        if first is last:
            return last.scrape, ""
        names = " and ".join(dict.fromkeys([first.source_name, last.source_name]))
        are = "are" if first.shares_start_with(last) else "seem to be"
        opening = f"The scrapes in {names} {are} of one server"
        if scrape_traffic(between := last.scrape.minus(first.scrape)):
            return between, f"{opening}, so this is what happened between them."
        return last.scrape, f"{opening}, with no request between them, so one counts."


class Servers:
    """Reads scrapes. Those of different servers add up, and those of one are subtracted."""

    def __init__(self) -> None:
        self._servers: list[_ScrapedServer] = []
        self._current = _MarkedScrape("")
        self._settled = Scrape()  # The servers that no further scrape is matched with.
        self._result: tuple[Scrape, list[str]] | None = None

    def start_source(self, name: str) -> None:
        self._end_scrape()
        self._current.source_name = name

    def read_line(self, line: str) -> bool:
        """Add a line for which `is_scrape_line` holds, and tell whether its metric is known."""
        marked = self._current
        if line.startswith("# TYPE"):
            if line == marked.first_type_line:  # Another scrape was appended to the file.
                self._end_scrape()
            self._current.first_type_line = self._current.first_type_line or line
            return self._current.scrape.read_line(line)
        is_known = marked.scrape.read_line(line)
        if is_known and "hostname" not in marked.marks and (host := _find_hostname(line)):
            marked.marks["hostname"] = host[1]
        elif not is_known and len(marked.marks) < 20 and (start := _match_start(line)):
            marked.marks.setdefault(start[1], start[2])
        return is_known

    def _end_scrape(self) -> None:
        marked, self._current = self._current, _MarkedScrape(self._current.source_name)
        if not (marked.scrape.series or marked.marks):
            return
        self._result = None
        if not any(server.take(marked) for server in self._servers):
            self._servers.append(_ScrapedServer(marked, marked))
        while len(self._servers) > 1 and (
            len(self._servers) > _MAX_SERVERS
            or sum(server.last.scrape.size for server in self._servers) > _MAX_SIZE
        ):
            self._settled.add(self._servers.pop(0).traffic()[0])

    def leave_out(self, other: "Servers") -> list[str]:
        """Drop what a server had counted when `other` scraped it, and return warnings."""
        self._result = None
        warnings = []
        for server, earlier in product(self._servers, [each.last for each in other._servers]):
            if server.first is not server.last or not server.last.follows(earlier):
                continue
            between, _ = _ScrapedServer(earlier, server.last).traffic()
            if between.is_recent and server.last.shares_start_with(earlier):
                server.first = earlier
                warnings.append(
                    f"The scrapes are of one server, so {server.last.source_name} stands for what "
                    f"happened since {earlier.source_name}."
                )
            elif between.is_recent:  # A comparison is usually across a restart.
                warnings.append(
                    f"Unless the server restarted, {server.last.source_name} also counts the "
                    f"requests in {earlier.source_name}, which makes a change seem smaller."
                )
        return warnings[:10]

    def result(self) -> tuple[Scrape, list[str]]:
        """Return the traffic of all servers together, and warnings."""
        self._end_scrape()
        if self._result is None:
            each = [server.traffic() for server in self._servers]
            scrapes = [self._settled] * bool(self._settled.series) + [scrape for scrape, _ in each]
            total = scrapes[0] if len(scrapes) == 1 else reduce(Scrape.add, scrapes, Scrape())
            self._result = total, [warning for _, warning in each if warning][:10]
        return self._result
