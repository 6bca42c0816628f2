import json
import logging
import random
from contextlib import ExitStack
from pathlib import Path

import pytest

from stepwatch import configure, request, step
from stepwatch._cli import main
from stepwatch.exporters import JsonLogExporter, LatencyLogExporter, PrometheusExporter
from stepwatch.testing import capture, sequential_ids


class Traffic:
    """Requests on a fake clock, written by the real exporters to `json`, `latency` and `scrape`."""

    def __init__(self, folder, clock, stack):
        self.json, self.latency, self._scrape = (folder / n for n in ("json", "latency", "scrape"))
        self.clock, self._stack = clock, stack
        self.random = random.Random(1)
        self._json_logger = self._log_to("report.json", self.json)
        self._log_to("stepwatch.trace", self.latency)
        self.start()

    def _log_to(self, name, path):
        logger, handler = logging.getLogger(name), logging.FileHandler(path, encoding="utf-8")
        self._stack.callback(logger.setLevel, logger.level)
        self._stack.callback(handler.close)
        self._stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        return logger

    def start(self, *more, slower_than=None, **options):
        self.metrics = PrometheusExporter(registry=None, **options)
        logs = JsonLogExporter(self._json_logger, slower_than=slower_than), LatencyLogExporter()
        recorder = configure(exporters=[self.metrics, *logs, *more])
        self._stack.enter_context(capture(recorder, clock=self.clock, new_id=sequential_ids()))

    @property
    def scrape(self):
        self._scrape.write_bytes(self.metrics.render())
        return self._scrape

    def spend(self, ms):
        self.clock.advance(ms / 1000)

    def steps(self, **times):
        for name, ms in times.items():
            with step(name):
                self.spend(ms)

    def serve(self, model="m", /, **times):
        with request(model_name=model, model_version="1"):
            self.steps(**times)


@pytest.fixture
def traffic(tmp_path, clock, no_maintenance):
    """Without maintenance, the collector's real pauses stay out of the fake traffic's scrapes."""
    with ExitStack() as stack:
        yield Traffic(tmp_path, clock, stack)


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a file, and return its path."""

    def save(content, name="saved"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def recorded():
    """Real output of KServe 0.21 and TorchServe 0.12."""
    return Path(__file__).parent / "recorded"


class Command:
    """Runs `stepwatch report` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def _run(self, arguments):
        self._capsys.readouterr()
        return main(["report", *map(str, arguments)]), *self._capsys.readouterr()

    def text(self, *arguments):
        status, out, err = self._run(arguments)
        assert (status, err) == (0, "")
        return out

    def json(self, *arguments):
        return json.loads(self.text("--json", *arguments))

    def model(self, *arguments):
        """Return the only model, with its parts by name, and their `shares`."""
        (model,) = self.json(*arguments)["models"]
        model["parts"] = parts = {part["name"]: part for part in model["parts"]}
        model["shares"] = {name: part["share"] for name, part in parts.items() if part["share"]}
        return model

    def error(self, *arguments):
        """Return the one-line message of a run that must fail."""
        status, out, err = self._run(arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err


@pytest.fixture
def report(capsys):
    return Command(capsys)
