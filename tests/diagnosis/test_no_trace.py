"""The app cannot tell that it is being sampled. CI runs this on every Python."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from support import answer, call


@pytest.mark.server
@pytest.mark.parametrize("seed", [1, 2])
def test_nothing_of_the_apps_outlives_its_use_while_snapshots_are_taken(seed):
    command = [sys.executable, Path(__file__).with_name("fragile_app.py"), str(seed), "1500"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout).keys() == {"ended in time", "requests seen"}


@pytest.mark.anyio
@pytest.mark.realtime
async def test_finalizers_stay_on_the_apps_threads_even_if_it_makes_little_garbage(diagnosed):
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalized_on[threading.current_thread().name] += 1

    async def app(scope, receive, send):
        for _ in range(gc.get_threshold()[0] // 30):
            Cycle()
        await asyncio.to_thread(time.sleep, 0.01)
        await answer(send)

    finalized_on, app = Counter(), diagnosed(app)
    gc.collect()
    for _ in range(200):
        await call(app)
    assert finalized_on.total() > 1000
    assert not [name for name in finalized_on if name.startswith("stepwatch")]


@pytest.mark.anyio
@pytest.mark.realtime
async def test_the_interpreters_settings_are_left_alone_while_threads_compete(diagnosed):
    def work():
        end = time.perf_counter() + 1.5
        while (now := time.perf_counter()) < end:
            if now > end - 1:  # By now, any lowering for an earlier test has been undone.
                settings.add((sys.getswitchinterval(), gc.get_threshold(), gc.isenabled()))

    async def app(scope, receive, send):
        await asyncio.to_thread(work)
        await answer(send)

    settings, app = set(), diagnosed(app)
    await asyncio.gather(*(call(app) for _ in range(4)))
    assert settings == {(0.005, gc.get_threshold(), True)}
