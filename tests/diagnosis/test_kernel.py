"""What the kernel says, in the forms that Linux, gVisor, musl and control groups give it."""

import _thread
import os
import struct
import threading
import time
from queue import SimpleQueue

import pytest
from diagnosis.stage import ON_LINUX

from stepwatch._diagnosis import host
from stepwatch._diagnosis.arrival import idle_seconds
from stepwatch._diagnosis.internals import interpreter_memory
from stepwatch._diagnosis.kernel import Kernel, state_in

GIL, STACK, TIMEOUT = interpreter_memory().start + 64, 0x7F0000001000, 0x7F0000002000


@pytest.mark.parametrize(
    ("address", "timeout", "is_glibc", "state"),
    [
        (GIL, TIMEOUT, True, "wants_gil"),
        (STACK, TIMEOUT, True, "futex"),
        (STACK, TIMEOUT, False, "unknown"),
        (STACK, 0, False, "futex"),
    ],
    ids=["the GIL", "a lock", "either, on musl", "a lock, on musl"],
)
def test_a_wait_that_may_be_for_the_gil_is_never_called_blocked(address, timeout, is_glibc, state):
    line = f"202 {address:#x} 0x80 0x2 {timeout:#x} 0x0 0x0 0x7f00 0x7f10"
    assert state_in(line.encode().split(), is_glibc=is_glibc) == state


@pytest.mark.parametrize(
    ("milliseconds", "mtu", "seconds"), [(12, 1500, 0.012), (0, 1500, 0), (0, 0, None)]
)
def test_a_zero_from_a_kernel_that_fills_nothing_in_is_unknown(milliseconds, mtu, seconds):
    assert idle_seconds(struct.pack("=52xI4xI", milliseconds, mtu)) == seconds


V2, V1 = "0::/pod/app\n", "3:cpuset:/\n2:cpu,cpuacct:/pod/app\n0::/\n"
STAT = "usage_usec 9\nnr_periods 40\nnr_throttled 10\n"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        (V2, {"pod/app/cpu.max": "50000 100000", "pod/app/cpu.stat": STAT}, 0.5),
        (
            V2,
            {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "25000 100000", "pod/cpu.stat": STAT},
            0.25,
        ),
        ("0::/\n", {"cpu.max": "50000 100000\n", "cpu.stat": STAT}, 0.5),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/cpu.stat": STAT,
            },
            0.5,
        ),
        (
            V1,
            {"cpu/pod/app/cpu.cfs_quota_us": "-1", "cpu/pod/app/cpu.cfs_period_us": "100000"},
            None,
        ),
        ("", {}, None),
    ],
)
def test_a_quota_of_the_process_or_of_a_group_above_it_limits_its_cores(
    tmp_path, membership, files, quota
):
    files = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert host.cores(tmp_path) == (quota or len(os.sched_getaffinity(0)))
    assert host.throttled_periods(tmp_path) == ((10, 40) if quota else (0, 0))


@ON_LINUX
def test_the_threads_of_numpys_openblas_are_found():
    pytest.importorskip("numpy")
    assert 1 <= host.native_threads()["openblas"] <= os.cpu_count()


@ON_LINUX
@pytest.mark.realtime
@pytest.mark.parametrize("is_native", [True, False])
def test_a_native_thread_is_told_from_a_python_thread_that_has_ended(is_native):
    def compute():
        end = time.thread_time() + 0.2
        while time.thread_time() < end:
            pass
        finished.put(None)

    def serve():
        while jobs.get():
            compute()

    jobs, finished = SimpleQueue(), SimpleQueue()
    _thread.start_new_thread(serve, ())  # `threading` does not know of this one.
    kernel = Kernel({})
    for now in (1.0, 2.0):
        if is_native:
            jobs.put(True)
        else:
            (thread := threading.Thread(target=compute)).start()
            thread.join()
        finished.get(timeout=60)
        kernel.read({}, (), 0.2)
        kernel.find_native_threads(now)
    jobs.put(False)
    assert kernel.native_cpu_rate == pytest.approx(0.8 * is_native, abs=0.3)
