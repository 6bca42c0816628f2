"""What `stepwatch dashboard` and `stepwatch rules` print."""

import json
from importlib.resources import files

from .grafana import dashboard_model
from .queries import shipped


def dashboard(*, native: bool) -> str:
    """Return a Grafana dashboard, as JSON."""
    model = dashboard_model()
    for variable in model["templating"]["list"]:
        variable["query"] = shipped(variable["query"], native=native)
    for panel in model["panels"]:
        for target in panel.get("targets", ()):
            target["expr"] = shipped(target["expr"], native=native)
    return json.dumps(model, indent=2) + "\n"


def rules(*, native: bool) -> str:
    """Return a Prometheus file of recording and alert rules, as YAML."""
    return shipped(files(__name__).joinpath("rules.yml").read_text("utf-8"), native=native)
