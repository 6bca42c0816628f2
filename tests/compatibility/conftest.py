from pathlib import Path

import pytest


@pytest.fixture
def stored():
    """The folder of what 0.1.0 wrote."""
    return Path(__file__).with_name("0.1.0")


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    """The folder of what each release wrote."""
    return Path(__file__).with_name(request.param)


@pytest.fixture(autouse=True)
def _torchserve_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("METRICS_LOCATION", str(tmp_path / "logs"))
    monkeypatch.setenv("TS_DISABLE_SYSTEM_METRICS", "true")


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    """The workers' directory. Recorders of one name add up, so each test has its own."""
    monkeypatch.setenv("STEPWATCH_DIR", str(tmp_path / "shared"))
    return tmp_path / "shared"
