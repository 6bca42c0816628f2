import pytest
from diagnosis.stage import Stage

from stepwatch import get_recorder, instrument


@pytest.fixture
def anyio_backend():
    return "asyncio"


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
