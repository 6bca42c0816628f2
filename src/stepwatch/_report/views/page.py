"""Draws a document as one HTML page, with no script and nothing to fetch.

The template escapes every value, and `_shown` keeps control characters out of it.
"""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from ..formatting import printable
from .document import Document


def render(document: Document) -> str:
    return _template().render(document=document)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = {
        "kind": lambda value: type(value).__name__,
        "percent": "{:.2%}".format,
        "split_at_code": re.compile("`([^`]*)`").split,
    }
    environment.filters.update(filters)
    return environment.get_template("page.html")


def _shown(value: object) -> object:
    """A macro's output is a subclass of `str`, and is left alone."""
    return printable(value) if type(value) is str else value
