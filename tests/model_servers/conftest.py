"""Starts the recipes' servers, with their telemetry off. `make test-model-servers` runs these."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support import EXAMPLES, ROOT, eventually, json_lines, serve


@pytest.fixture(autouse=True, scope="session")
def _only_loopback():
    """Ray's replicas listen on every address, and no option stops that."""
    if [name for name, each in psutil.net_if_stats().items() if each.isup] != ["lo"]:
        pytest.exit("Run make test-model-servers, which gives these no network but loopback.")


@pytest.fixture
def home():
    """A folder with a short path, because Ray makes Unix sockets deep inside it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        yield Path(name)


@pytest.fixture
def recipe(home):
    @contextmanager
    def start(name, example, *command, changes=None, env=None, ready):
        """Serve an example, or a changed copy of it, as main.py."""
        source = (EXAMPLES / example).read_text()
        assert source in (ROOT / "docs" / "model-servers.md").read_text()
        for old, new in (changes or {}).items():
            assert old in source
            source = source.replace(old, new)
        (home / "main.py").write_text(source)
        python = ROOT / f"{os.environ['SERVER_VENV']}-{name}" / "bin" / "python"
        env = {"HOME": str(home), "TMPDIR": str(home), **(env or {})}
        with serve(*command, program=python, cwd=home, env=env, ready=ready) as server:
            yield server

    return start


@pytest.fixture
def logged(home):
    def lines(count):
        """Wait for this many lines in requests.jsonl, and return them."""
        path = home / "requests.jsonl"
        eventually(lambda: len(json_lines(path)) >= count)
        return json_lines(path)

    return lines
