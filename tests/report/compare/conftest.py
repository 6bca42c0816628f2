import json

import pytest

from stepwatch import request
from stepwatch._cli import main


class Command:
    """Runs `stepwatch compare`, or another command, in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments, command="compare"):
        """Return the exit status, the output on one line, and the errors."""
        self._capsys.readouterr()
        try:
            status = main([command, *map(str, arguments)])
        except SystemExit as error:
            status = error.code
        out, err = self._capsys.readouterr()
        return status, " ".join(out.split()), err

    def json(self, *arguments):
        status, out, err = self.run("--json", *arguments)
        assert (status, err) == (0, "")
        return json.loads(out)

    def model(self, *arguments):
        """Return the only comparison, with its parts by name."""
        (model,) = self.json(*arguments)["models"]
        return model | {"parts": {part["name"]: part for part in model["parts"]}}

    def limit(self, limit, *arguments, command="compare"):
        """Return the exit status, and the result of the only check."""
        status, out, _ = self.run("--json", "--fail-if", limit, *arguments, command=command)
        (check,) = json.loads(out)["limits"]
        return status, check["result"]

    def error(self, *arguments, command="compare"):
        """Return the one-line message of a run that must fail."""
        status, _, err = self.run(*arguments, command=command)
        assert (status, err.count("\n")) == (1, 1)
        return err


@pytest.fixture
def compare(capsys):
    return Command(capsys)


@pytest.fixture
def serve(traffic):
    """Serve requests whose steps take about so many ms, give or take 10%."""

    def serve(count=100, model="m", version="1", **times):
        for _ in range(count):
            with request(model_name=model, model_version=version):
                traffic.steps(**{k: v * traffic.random.uniform(0.9, 1.1) for k, v in times.items()})

    return serve


@pytest.fixture
def run(traffic, serve, save):
    """Serve as a newly started server, and return a path for each format that it wrote."""
    runs = []

    def run(*arguments, **times):
        logs = {"json": traffic.json, "latency": traffic.latency}
        sizes = {name: path.stat().st_size for name, path in logs.items()}
        traffic.start()
        serve(*arguments, **times)
        texts = {name: path.read_bytes()[sizes[name] :] for name, path in logs.items()}
        texts["scrape"] = traffic.metrics.render()
        runs.append({name: save(text, f"{name}{len(runs)}") for name, text in texts.items()})
        return runs[-1]

    return run
