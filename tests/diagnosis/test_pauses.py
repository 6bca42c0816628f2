"""A process that is stopped from outside is not held up by its own code."""

import json
import threading
from time import perf_counter

import pytest
from diagnosis.stage import ON_LINUX

from stepwatch._diagnosis import pauses as module
from support import run_script

pytestmark = ON_LINUX

PAUSED_APP = """
import asyncio, json, os, subprocess, time
from stepwatch import instrument
from stepwatch.testing import CapturingExporter

STOP = f"read go; kill -STOP {os.getpid()}; sleep 1; kill -CONT {os.getpid()}"
stopper = subprocess.Popen(["sh", "-c", STOP], stdin=subprocess.PIPE, bufsize=0)

async def app(scope, receive, send):
    time.sleep(0.001)
    if scope["path"] == "/stop":
        stopper.stdin.write(b"go\\n")
        stopper.wait()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body"})

async def main():
    for path in ["/"] * 100 + ["/stop"] + ["/"] * 100:
        scope = {"type": "http", "method": "GET", "path": path, "headers": []}
        await instrumented(scope, None, lambda message: asyncio.sleep(0))

instrumented = instrument(app, exporters=[seen := CapturingExporter()], diagnose=True)
asyncio.run(main())
causes = max(seen.requests, key=lambda record: record.duration).causes
print(json.dumps([[each.cause, each.activity, each.function, each.seconds] for each in causes]))
"""


@pytest.mark.server
@pytest.mark.realtime
def test_a_pause_is_the_cause_and_no_warning_blames_code(tmp_path):
    result = run_script(tmp_path, PAUSED_APP)
    *largest, seconds = max(json.loads(result.stdout), key=lambda cause: cause[-1])
    assert largest == ["cpu_wait", "paused", None]
    assert seconds > 0.9
    assert "The process was paused" in result.stderr
    assert "event loop was blocked" not in result.stderr


def test_a_request_that_ends_while_the_sampler_is_checking_sees_the_pause(monkeypatch):
    pauses, warnings, seen_by_request = module.Pauses(), [], []
    pauses.expect(0.01, 0)
    began = perf_counter()

    def read_from_kernel(native_id):
        """The sampler can lose the GIL here, and a request's thread then runs."""
        monkeypatch.setattr(module, "_times_asleep", lambda native_id: 1)
        pauses.check(began + 1001)
        seen_by_request.append(pauses.seconds_since(began))
        return 1

    monkeypatch.setattr(module, "_times_asleep", read_from_kernel)
    monkeypatch.setattr(module, "warn", warnings.append)
    pauses.check(began + 1000)
    assert seen_by_request == [pauses.seconds_since(began)] == [pytest.approx(1001, abs=1)]
    assert len(warnings) == 1


@pytest.mark.parametrize(("wake_ups", "paused_seconds"), [(15, 10), (2000, 0)])
def test_a_wait_for_the_gil_is_no_pause(monkeypatch, wake_ups, paused_seconds):
    """A call that sleeps with the GIL held leaves the process as idle as a pause does."""
    monkeypatch.setattr(module, "_times_asleep", lambda native_id: wake_ups)
    pauses, began = module.Pauses(), perf_counter()
    pauses.expect(0.0, 0)
    pauses.check(began + 10)
    assert pauses.seconds_since(began) == pytest.approx(paused_seconds, abs=1)


def test_the_kernel_counts_a_threads_sleeps():
    before = module._times_asleep(threading.get_native_id())
    threading.Event().wait(0.05)
    assert module._times_asleep(threading.get_native_id()) > before
