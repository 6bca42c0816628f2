"""The order of the exit hooks."""

import pytest

from support import run_script

pytestmark = pytest.mark.server

HOOKS = """
        from stepwatch._runtime import ExitStage, at_exit, watch_child_exit
        import functools, logging, multiprocessing

        say = functools.partial(print, flush=True)
        for stage in reversed(ExitStage):
            at_exit(stage, functools.partial(say, stage.name))
        at_exit(ExitStage.FLUSH_EXPORTERS, lambda: 1 / 0)
"""
FLUSHES = ["FLUSH_EXPORTERS", "CLOSE_RECORDERS", "FLUSH_WARNINGS"]


def test_the_stages_run_in_order_around_loggings_shutdown_though_a_hook_raises(tmp_path):
    source = f"""{HOOKS}
        class Handler(logging.Handler):
            def close(self):
                say("logging")

        handler = Handler()
    """
    result = run_script(tmp_path, source)
    assert result.stdout.split() == [*FLUSHES, "logging", "REMOVE_FILES"]
    assert "ZeroDivisionError" in result.stderr


def test_a_forked_child_flushes_once_and_removes_nothing(tmp_path):
    source = f"""{HOOKS}
        def work():
            watch_child_exit(), watch_child_exit()

        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join()
        say("joined")
    """
    assert run_script(tmp_path, source).stdout.partition("joined")[0].split() == FLUSHES
