"""Asks the kernel whether a thread is on a core, waits for one or for the GIL, or sleeps."""

import os
import platform
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, cached_property

from .internals import interpreter_memory
from .libc import AVAILABLE, ProcFile, cpu_clock, libc
from .snapshot import BUSY_CPU_RATE, KernelState, Scheduling

_MEMORY_SECONDS = 0.1  # Rates are averaged over about this long.
_SEARCH_EVERY_SECONDS = 1.0
_FUTEX_CALLS = (b"202", b"98")  # The system call's number on x86-64 and on ARM64.


class _KernelThread:
    """The recent CPU use of one thread."""

    def __init__(self, native_id: int, is_main: bool) -> None:
        self._native_id = native_id
        if is_main and not self._proc_file("stat").words():
            self._native_id = os.getpid()  # After a fork, older Pythons still give the parent's id.
        self.cpu_rate = 0.0
        self._has_run = True
        self._cpu_seconds = 0.0
        self._scheduler_totals = (0, 0)
        self._recent_run = self._recent_wait = 0.0

    def _proc_file(self, name: str) -> ProcFile:
        return ProcFile(f"/proc/self/task/{self._native_id}/{name}")

    @cached_property
    def _system_call(self) -> ProcFile:
        return self._proc_file("syscall")

    @cached_property
    def _scheduler_statistics(self) -> ProcFile:
        return self._proc_file("schedstat")

    def read_cpu(self, elapsed: float) -> None:
        seconds = self._cpu_seconds
        with suppress(OSError):  # It has ended.
            seconds = time.clock_gettime(cpu_clock(self._native_id))
        self.cpu_rate = _smoothed(self.cpu_rate, seconds - self._cpu_seconds, elapsed)
        self._has_run, self._cpu_seconds = seconds != self._cpu_seconds, seconds

    def state(self) -> KernelState:
        return state_in(self._system_call.words(), is_glibc=_is_glibc())

    def scheduling(self, state: KernelState) -> Scheduling:
        is_active = state in ("runnable", "wants_gil") or (state == "futex" and self._has_run)
        if is_active and (words := self._scheduler_statistics.words()):
            self._add_scheduler_totals(*map(int, words[:2]))
        core_wait_share = self._recent_wait / (self._recent_run + self._recent_wait or 1)
        return Scheduling(state, self.cpu_rate, core_wait_share, self._has_run)

    def _add_scheduler_totals(self, total_run_ns: int, total_wait_ns: int) -> None:
        """Update the moving averages of the time on a core, and of the time waiting for one."""
        run = (total_run_ns - self._scheduler_totals[0]) / 1e9
        wait = (total_wait_ns - self._scheduler_totals[1]) / 1e9
        self._scheduler_totals = total_run_ns, total_wait_ns
        kept = 0.5 ** ((run + wait) / _MEMORY_SECONDS)
        # A first reading covers the thread's whole life, and must not outweigh the next ones.
        weight = _MEMORY_SECONDS / max(run + wait, _MEMORY_SECONDS)
        self._recent_run = self._recent_run * kept + run * weight
        self._recent_wait = self._recent_wait * kept + wait * weight


class Kernel:
    """Reads the process's threads once for each snapshot, without releasing the GIL.

    Attributes:
        process_cpu_rate: The CPU seconds a second of all threads.
        native_cpu_rate: Those of the threads that are not Python's.
    """

    def __init__(self, native_ids: Mapping[int, int]) -> None:
        """Take a first reading, which gives no rates: it covers the threads' whole lives."""
        self.native_cpu_rate = 0.0
        self._threads: dict[int, _KernelThread] = {}  # By native id: idents are reused at once.
        self._native_threads: dict[int, _KernelThread] = {}
        self._next_search_at = 0.0
        self._process_seconds = time.process_time()
        self.process_cpu_rate = 0.0
        self.read(native_ids, (), float("inf"))

    def read(
        self, native_ids: Mapping[int, int], needed: Collection[int], elapsed: float
    ) -> dict[int, Scheduling]:
        """Describe, by ident, the `needed` threads and the busy ones that may hold them up."""
        unknown = dict.fromkeys(needed, Scheduling())
        if not AVAILABLE:
            return unknown
        main, sampler = threading.main_thread().ident, threading.get_ident()
        known = self._threads
        self._threads = {
            native_id: known.get(native_id) or _KernelThread(native_id, ident == main)
            for ident, native_id in native_ids.items()
        }
        for thread in self._threads.values():
            thread.read_cpu(elapsed)
        seconds = time.process_time()
        self.process_cpu_rate = _smoothed(
            self.process_cpu_rate, seconds - self._process_seconds, elapsed
        )
        self._process_seconds = seconds
        for native_id in self._threads.keys() & self._native_threads.keys():
            del self._native_threads[native_id]  # It was found before Python had listed it.
        for thread in self._native_threads.values():
            thread.read_cpu(elapsed)
        self.native_cpu_rate = sum(each.cpu_rate for each in self._native_threads.values())

        threads = {
            ident: self._threads[native_id]
            for ident, native_id in native_ids.items()
            if ident != sampler
            and (ident in needed or self._threads[native_id].cpu_rate > BUSY_CPU_RATE)
        }
        states = {ident: thread.state() for ident, thread in threads.items()}
        if "wants_gil" in states.values() and "runnable" in states.values():
            # The thread that we took the GIL from may not have gone to sleep yet.
            libc().usleep(30)
            states |= {i: threads[i].state() for i in states if states[i] == "runnable"}
        return unknown | {ident: threads[ident].scheduling(states[ident]) for ident in threads}

    def find_native_threads(self, now: float) -> None:
        """Look for new ones, if some CPU time is no known thread's. This releases the GIL.

        Such time may also be that of Python threads that have ended, so it is only a hint.
        """
        known_rate = self.native_cpu_rate + sum(each.cpu_rate for each in self._threads.values())
        if now < self._next_search_at or self.process_cpu_rate < known_rate + BUSY_CPU_RATE:
            return
        self._next_search_at, known = now + _SEARCH_EVERY_SECONDS, self._native_threads
        with suppress(OSError):
            ids = set(map(int, os.listdir("/proc/self/task"))) - {os.getpid(), *self._threads}
            self._native_threads = {i: known.get(i) or _KernelThread(i, False) for i in ids}
            for each in ids - known.keys():
                self._native_threads[each].read_cpu(float("inf"))

    def is_in_futex(self, native_id: int) -> bool:
        """Ask again about a thread that the latest `read` described."""
        return self._threads[native_id].state() == "futex"


def state_in(system_call: list[bytes], *, is_glibc: bool) -> KernelState:
    """Interpret a thread's `syscall` file in /proc: a number, and then the arguments in hex."""
    if not system_call:
        return "unknown"
    if system_call[0] in (b"running", b"-1"):
        return "runnable"
    if system_call[0] not in _FUTEX_CALLS:
        return "asleep"
    address, timeout = int(system_call[1], 16), int(system_call[4], 16)
    if address in interpreter_memory():
        return "wants_gil"
    # musl waits for a condition variable at an address on the waiter's own stack. So only the
    # timeout, which a wait for the GIL always has, says anything there.
    return "futex" if is_glibc or not timeout else "unknown"


@cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _smoothed(rate: float, seconds: float, elapsed: float) -> float:
    """Return a moving average of CPU seconds a second, after one more reading."""
    weight = 1 / (1 + _MEMORY_SECONDS / 2 / elapsed)
    return rate + weight * (seconds / elapsed - rate)
