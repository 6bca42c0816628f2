import importlib
import sys
import textwrap

import pytest

from stepwatch._additions import additions
from stepwatch._recorder import Recorder
from support import json_lines


@pytest.fixture
def auto(tmp_path, monkeypatch):
    """Returns a function that writes main.py and other files, and imports `stepwatch.auto`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in vars(additions).items():
        monkeypatch.setattr(additions, name, value)  # To have it put back.
    monkeypatch.setattr(Recorder, "_newest", None)  # An earlier test's.

    def load(main, files=None, **variables):
        for name, source in {"main": main, **(files or {})}.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        for name, value in {"APP": "main:app", "LOG": "run.jsonl", **variables}.items():
            monkeypatch.setenv(f"STEPWATCH_{name}", value)
        return importlib.import_module("stepwatch.auto").app

    yield load
    if Recorder._newest:
        Recorder._newest.close()
    for name in ("stepwatch.auto", *(path.stem for path in tmp_path.glob("*.py"))):
        sys.modules.pop(name, None)


@pytest.fixture
def logged(tmp_path):
    """Returns a function that closes the recorders, and reads the log."""

    def lines(*recorders, name="run.jsonl"):
        for recorder in (Recorder._newest, *recorders):
            recorder.close()
        return json_lines(tmp_path / name)

    return lines


@pytest.fixture
def refusal(auto, capsys):
    """Returns a function like `auto`, which gives the one line that it fails with."""

    def message(*arguments, **variables):
        with pytest.raises(SystemExit) as raised:
            auto(*arguments, **variables)
        assert raised.value.code == 3
        [line] = capsys.readouterr().err.splitlines()
        return line

    return message
