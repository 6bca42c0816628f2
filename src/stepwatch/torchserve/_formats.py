"""How TorchServe writes a number, a scrape and the fields of a log line."""

import re
from functools import lru_cache
from itertools import accumulate
from urllib.parse import quote

from .._scrape.family import Family, escape
from .._store import Values
from ._catalog import Declaration

_BREAKS_A_LINE = re.compile(r"[,:|\x00-\x1f\x7f-\x9f\u2028\u2029]|%(?=[0-9A-Fa-f]{2})")


def java_double(number: float) -> str:
    """Return a finite number as Java's `Double.toString` does."""
    text = repr(number)
    if 1e-3 <= abs(number) < 1e7 or not number:
        return text
    mantissa, _, exponent = text.lstrip("-").partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).lstrip("0")
    power = int(exponent or 0) + len(digits) - len(fraction) - 1
    return f"{'-' * (number < 0)}{digits[0]}.{digits[1:].rstrip('0') or 0}E{power}"


def help_text(declaration: Declaration) -> str:
    """Return the text of a metric's HELP line."""
    return f"Torchserve prometheus {declaration.type} metric with unit: {declaration.unit}"


class TorchServeFamily(Family):
    """A family as the Java client prints it: a comma after every label."""

    replaces_others = True

    def text(self) -> str:
        name, about = self.name, self.help.replace("\\", r"\\").replace("\n", r"\n")
        lines = [f"# HELP {name} {about}\n# TYPE {name} {self.type}\n"]
        les = [*map(java_double, self.bounds), "+Inf"]
        for (names, values), numbers in self.series.items():
            labels = "".join(f'{n}="{escape(v)}",' for n, v in zip(names, values, strict=True))
            if self.type != "histogram":
                lines.append(f"{name}{{{labels}}} {java_double(numbers[0])}\n")
                continue
            counts = list(map(java_double, accumulate(numbers[:-1])))
            for le, count in zip(les, counts, strict=True):
                lines.append(f'{name}_bucket{{{labels}le="{le}",}} {count}\n')
            lines.append(f"{name}_count{{{labels}}} {counts[-1]}\n")
            lines.append(f"{name}_sum{{{labels}}} {java_double(numbers[-1])}\n")
        return "".join(lines)


def field(text: str) -> str:
    """Percent-encode whatever could end a field or a line, or be taken for such an encoding."""
    return _BREAKS_A_LINE.sub(lambda found: quote(found[0], safe=""), text)


def name_and_unit(declaration: Declaration) -> str:
    """Return the part of a log line between its time and its value: ` - Name.unit:`."""
    return f" - {field(declaration.name).replace('.', '%2E')}.{field(declaration.unit)}:"


@lru_cache(maxsize=4096)
def line_dimensions(labels: Values, values: Values) -> str:
    """Return the part of a log line between its value and its ids: `|#Name:value|#hostname:h`."""
    pairs = [f"{field(n)}:{field(v)}" for n, v in zip(labels[:-1], values[:-1], strict=True)]
    return f"|#{','.join(pairs)}|#hostname:{field(values[-1])}"
