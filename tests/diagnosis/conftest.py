import pytest
from diagnosis.stage import Stage

from stepwatch import get_recorder, instrument


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _steady_sampling(monkeypatch):
    """These tests are of single requests, so no test's cost may slow the next one's sampling."""
    for budget in ("CPU_BUDGET", "_CPU_BUDGET_WHEN_BUSY"):
        monkeypatch.setattr(f"stepwatch._diagnosis.pacing.{budget}", 0.5)


@pytest.fixture
def diagnosed(seen):
    """Instruments an app with diagnosis on, until the end of the test."""
    apps = []

    def make(app, *exporters, **options):
        apps.append(instrument(app, exporters=[seen, *exporters], diagnose=True, **options))
        return apps[-1]

    yield make
    for app in apps:
        get_recorder(app).close()


@pytest.fixture
async def stage():
    stage = Stage()
    yield stage
    await stage.close()
