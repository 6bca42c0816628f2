"""`stepwatch compare`: reads both sides as the report does, and writes the output asked for.

The report's `Summary` of a model becomes a `Side`. `pairing` puts two of them into a `Comparison`,
whose intervals come from `uncertainty`. `wording` gives it a verdict, `limits` checks it, and
`terminal`, `page` or `json_output` shows it.
"""

import json
from argparse import Namespace

from .._report.compare.limits import check_comparisons, exit_status
from .._report.compare.pairing import of_version, pair, two_versions
from .._report.errors import CommandError
from .._report.model.traffic import Summary
from .._report.read.reader import Reader
from .._report.read.sources import display_name
from .._report.views import compare_json as json_output
from .._report.views import compare_page as page
from .._report.views import compare_terminal as terminal
from .._report.views.terminal import show
from .report import check_page_name, explain_empty_report, read_sources, write_page


def compare(options: Namespace) -> int:
    """Run the command with its parsed options, and return its exit status."""
    check_page_name(options.html)
    before, after, warnings = _read_sides(options)
    comparisons, unmatched = pair(before, after)
    if not comparisons:
        first, second = (", ".join(each.title() for each in side[:5]) for side in (before, after))
        raise CommandError(
            f"nothing to compare: before has {first}, and after has {second}. "
            "To choose among versions, use --versions OLD NEW."
        )
    warnings += unmatched
    checks = check_comparisons(options.fail_if, comparisons)
    if options.html:
        write_page(options.html, page.render(comparisons, checks, warnings))
    if options.json:
        print(json.dumps(json_output.document(comparisons, checks, warnings), indent=2))
    else:
        show(terminal.tables(comparisons, checks, warnings))
    return exit_status(checks)


def _read_sides(options: Namespace) -> tuple[list[Summary], list[Summary], list[str]]:
    """Return the summaries before, those after, and warnings."""
    first, second = options.before, options.after or options.before
    if options.after == first == "-":
        raise CommandError("only one of the two sources can be standard input.")
    reader, warnings = read_sources([first], options, keep_history=True)
    if options.after:
        later, more_warnings = read_sources([second], options, keep_history=True)
        warnings += more_warnings
        if not options.versions:
            warnings += later.servers.leave_out(reader.servers)
            warnings += reader.servers.leave_out(later.servers)
    before = _summaries(reader, first, warnings)
    after = _summaries(later, second, warnings) if options.after else before
    if options.versions:
        before = of_version(before, options.versions[0], display_name(first))
        after = of_version(after, options.versions[1], display_name(second))
    elif not options.after:
        before, after = two_versions(before, display_name(first))
    return before, after, warnings


def _summaries(reader: Reader, source: str, warnings: list[str]) -> list[Summary]:
    if summaries := reader.summaries():
        return summaries
    raise CommandError(" ".join([explain_empty_report(reader, [source]), *warnings]))
