"""The maintenance thread."""

import pytest

from support import run_script


@pytest.mark.server
def test_jobs_run_despite_errors_end_with_their_object_and_stay_out_of_a_fork(tmp_path):
    source = """
        import os, threading, weakref
        from stepwatch._runtime import every_second

        class Job:
            def __init__(self):
                self.runs = threading.Semaphore(0)
                every_second(self.run)

            def run(self):
                self.runs.release()
                raise RuntimeError

        assert threading.active_count() == 1
        kept, dropped = Job(), weakref.ref(Job())
        assert dropped() is None
        if os.fork() == 0:
            assert threading.active_count() == 1
            own = Job()
            assert own.runs.acquire(timeout=30) and own.runs.acquire(timeout=30)
            os._exit(kept.runs.acquire(blocking=False))
        assert kept.runs.acquire(timeout=30) and kept.runs.acquire(timeout=30)
        assert (os.wait()[1], threading.active_count()) == (0, 2)
    """
    run_script(tmp_path, source)


@pytest.mark.server
def test_an_object_may_die_together_with_its_class(tmp_path):
    source = """
        import gc
        from stepwatch._runtime import every_second, watch_forks

        class Job: ...

        gc.disable()
        Job.only = Job()
        Job.run = lambda self: None  # Younger than the object, so that it is collected after it.
        every_second(Job.only.run)
        watch_forks(Job.only.run)
        del Job
        gc.collect()
    """
    assert run_script(tmp_path, source).stderr == ""
