"""`stepwatch compare`: reads both sides as the report does, and writes the output asked for."""

from argparse import Namespace

from .._report.compare.limits import check_comparisons, check_new_models
from .._report.compare.pairing import of_version, pair, two_versions
from .._report.errors import CommandError
from .._report.model.traffic import Traffic
from .._report.read.reader import LineReader, SplitReader
from .._report.read.sources import display_name
from .._report.views import terminal
from .._report.views.compare import compare_document
from .._report.views.compare_json import compare_json
from .._report.wording.compare import unpaired
from .._report.wording.terms import title
from .inputs import nothing_to_show, read_sources
from .outputs import check_page_name, exit_status, print_json, write_page


def compare(options: Namespace) -> int:
    """Run the command with its parsed options, and return its exit status."""
    check_page_name(options.html)
    before, after, warnings = _read_sides(options)
    pairing = pair(before, after)
    if not (comparisons := pairing.comparisons):
        first, second = (", ".join(map(title, side[:5])) for side in (before, after))
        raise CommandError(
            f"nothing to compare: before has {first}, and after has {second}. "
            "To choose among versions, use --versions OLD NEW."
        )
    warnings += unpaired(pairing)
    checks = check_comparisons(options.fail_if, comparisons)
    checks += check_new_models(options.fail_if, pairing.only_after)
    document = compare_document(comparisons, warnings, checks)
    if options.html:
        write_page(options.html, document)
    if options.json:
        print_json(compare_json(comparisons, warnings, checks))
    else:
        terminal.show(document)
    return exit_status(checks)


def _read_sides(options: Namespace) -> tuple[list[Traffic], list[Traffic], list[str]]:
    """Return the traffic before, that after, and warnings."""
    first, second = options.before, options.after or options.before
    if options.split is not None:
        before, after, warnings = _read_split(options)
    elif options.after:
        before, after, warnings = _read_two(options)
    else:
        reader, warnings = read_sources([first], options)
        before = after = _traffic(reader, first, warnings)
    if options.versions:
        before = of_version(before, options.versions[0], display_name(first))
        after = of_version(after, options.versions[1], display_name(second))
    elif not options.after and options.split is None:
        before, after = two_versions(before, display_name(first))
    return before, after, warnings


def _read_two(options: Namespace) -> tuple[list[Traffic], list[Traffic], list[str]]:
    first, second = options.before, options.after
    if first == second == "-":
        raise CommandError("only one of the two sources can be standard input.")
    earlier, warnings = read_sources([first], options)
    later, more_warnings = read_sources([second], options)
    warnings += more_warnings
    if not options.versions:
        warnings += later.servers.leave_out(earlier.servers)
        warnings += earlier.servers.leave_out(later.servers)
    return _traffic(earlier, first, warnings), _traffic(later, second, warnings), warnings


def _read_split(options: Namespace) -> tuple[list[Traffic], list[Traffic], list[str]]:
    if options.after:
        raise CommandError("--split divides one source, so name only one. It may be a directory.")
    source, reader = options.before, SplitReader(options.since, options.split, options.until)
    _, warnings = read_sources([source], options, reader)
    before = _traffic(reader, source, warnings)
    reader.later.selection.check(has_scrape=False)  # Its warnings are the same as those above.
    return before, _traffic(reader.later, source, warnings), warnings


def _traffic(reader: LineReader, source: str, warnings: list[str]) -> list[Traffic]:
    if traffic := reader.traffic():
        return traffic
    raise nothing_to_show(reader, [source], warnings)
