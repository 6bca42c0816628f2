"""The errors that the command expects."""

from json import JSONDecodeError


class CommandError(Exception):
    """Ends the command with exit status 1. The message is one line that names the cause."""


class NewerFormatError(Exception):
    """A log line was written by a later release, in a version that this one cannot read."""

    def __init__(self, version: int) -> None:
        self.version = version


class LimitError(ValueError):
    """A line is past one of the report's limits. The message says which, for the user to see."""


# What parsing raises when a line has a known format, but a value is missing or makes no sense.
PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def reason(error: Exception) -> str:
    """Say why a line could not be read, without quoting it."""
    if isinstance(error, LimitError):
        return str(error)
    if isinstance(error, JSONDecodeError):
        return "it is cut short, or is not valid JSON"
    return "a value is missing, impossible or of the wrong type"
