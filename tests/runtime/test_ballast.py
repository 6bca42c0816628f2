"""Threads that wake now and then leave the collections, and so the finalizers, to the app."""

import pytest

from support import run_script

pytestmark = pytest.mark.server

STARTS = {
    "maintenance": "every_second(job.run); wake = lambda: None",
    "log": "writer = BackgroundWriter(job.run, None, 1000); wake = lambda: writer.put('', 0)",
}


@pytest.mark.parametrize("thread", STARTS)
def test_work_just_below_the_threshold_starts_no_collection(tmp_path, thread):
    source = f"""
        import gc, queue, sys, threading
        from stepwatch._core.background import BackgroundWriter
        from stepwatch._runtime import every_second

        class Container: ...

        class Job:
            def run(self, lines=None):
                [Container() for _ in range(300)]
                runs.put(None)

        sys.setswitchinterval(100)  # So this thread goes on only once the other is asleep again.
        gc.set_threshold(1000)
        gc.collect()
        job, runs, kept, collected_on = Job(), queue.SimpleQueue(), [], set()
        {STARTS[thread]}
        wake(), runs.get()

        gc.callbacks.append(lambda *_: collected_on.add(threading.current_thread().name))
        for _ in range(2):
            while not 900 <= gc.get_count()[0] < 950:
                kept.append(Container())
            wake(), runs.get()
        print(collected_on - {{"MainThread"}})
    """
    assert run_script(tmp_path, source).stdout == "set()\n"
