"""What Stepwatch does to the interpreter: its threads, and its hooks for fork, exit and the GC.

No other package starts a thread or adds such a hook, and ruff checks that.
"""

from threading import Thread

from . import collector
from .ballast import Ballast
from .exits import ExitStage, at_exit, watch_child_exit
from .forks import around_fork, in_forked_child, watch_forks
from .periodic import every_second
from .threads import run_off_the_loop, start_thread, try_start_thread

__all__ = [
    "Ballast",
    "ExitStage",
    "Thread",
    "around_fork",
    "at_exit",
    "collector",
    "every_second",
    "in_forked_child",
    "run_off_the_loop",
    "start_thread",
    "try_start_thread",
    "watch_child_exit",
    "watch_forks",
]
