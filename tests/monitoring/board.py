"""Asks a Prometheus what the dashboard would show."""

import io
import json
import re
import time
from collections import defaultdict
from contextlib import redirect_stdout
from functools import cache, partial
from string import Template

from stepwatch._cli import main
from support import eventually


@cache
def printed(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0
    return output.getvalue()


@cache
def board(native=False):
    """Return the panels by title, and the variables by name."""
    model = json.loads(printed("dashboard", *["--native"] * native))
    panels = {each["title"]: each for each in model["panels"] if each["type"] != "row"}
    return panels, {each["name"]: each for each in model["templating"]["list"][1:]}


def filled(promql, window=300, **chosen):
    """Fill in variables as Grafana does. One that the dashboard lacks is an error."""
    values = {name: variable["allValue"] for name, variable in board()[1].items()}
    milliseconds = round(1000 * window)
    values |= {"__rate_interval": f"{milliseconds}ms", "__rate_interval_ms": milliseconds}
    values["__interval"] = f"{min(milliseconds // 4, 250)}ms"
    return Template(promql).substitute(values | chosen)


def shown(query, title, native=False, **chosen):
    """Return a panel's lines by their legends."""
    lines = {}
    for target in board(native)[0][title]["targets"]:
        for series in query(filled(target["expr"], **chosen)):
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
            legend = legend.format_map(defaultdict(str, series["metric"]))  # As Grafana does.
            assert legend not in lines
            lines[legend] = float(series["value"][1])
    return lines


def options_of(query, variable, native=False, **chosen):
    """Return the values that a variable offers."""
    call = filled(board(native)[1][variable]["query"], **chosen)
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", call).groups()
    return query("", api=f"label/{label}/values", **{"match[]": selector})


def moment(queries, promql):
    """Return a recent time at which this holds in each Prometheus, and no scrape is under way."""

    def holds():
        at = round(time.time(), 3)
        for query in queries:  # A target's next scrape begins only after its last has been stored.
            eventually(partial(query, f"min(timestamp(up)) > {at}"))
        return all(query(promql, time=at) for query in queries) and at

    return eventually(holds)
