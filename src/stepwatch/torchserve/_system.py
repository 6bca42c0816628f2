"""The machine's metrics, sampled by one worker of the server."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from .._core.metrics import RecorderMetrics
from .._core.warnings import warn
from .._runtime import Ballast, Thread, start_thread, watch_forks
from .._store import FileLock
from ._catalog import GPU_UNITS
from ._inputs import require
from ._writers import MetricWriter

_MB, _GB = 2**20, 2**30
_FIRST_CPU_SECONDS = 0.1  # psutil needs two readings at least this far apart.

# These say that the machine has no such number to give, as a GPU in MIG mode has no utilization.
# Nothing is lost, so they get one warning, and are not counted as drops.
_NOT_AVAILABLE = (
    "NVML_ERROR_NOT_SUPPORTED",
    "NVML_ERROR_NO_PERMISSION",
    "NVML_ERROR_DRIVER_NOT_LOADED",
    "NVML_ERROR_LIBRARY_NOT_FOUND",
)


class SystemSampler:
    """A thread in each worker. Only the one that holds the server's lock writes samples."""

    def __init__(
        self, metrics: RecorderMetrics, writers: Mapping[str, MetricWriter], interval_seconds: float
    ) -> None:
        self._metrics = metrics
        self._writers = writers
        self._interval = interval_seconds
        self._warned: set[str] = set()
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        self._thread: Thread | None = None
        self._stop = threading.Event()

    def start(self) -> None:
        """Start the thread, unless it runs."""
        if self._thread is None:
            self._thread = start_thread("system", self._run, self._stop)

    def close(self) -> None:
        """Stop the thread. Another worker then takes over."""
        if thread := self._thread:
            self._stop.set()
            thread.join(5)
            self._reset()

    def _run(self, stop: threading.Event) -> None:
        psutil = require("psutil")
        lock = self._metrics.store.election("torchserve-system")
        pause = _FIRST_CPU_SECONDS
        self._guarded(psutil.cpu_percent)  # The first reading only starts the average.
        ballast = Ballast()
        while not ballast.wait(stop.wait, pause):
            pause = self._interval
            self._guarded(self._sample, lock)
        if lock:
            lock.release()

    def _guarded(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._metrics.faults.report("system_metrics_error", "A system metric failed.", error)

    def _sample(self, lock: FileLock | None) -> None:
        # psutil gives the average since this thread last asked. Every worker asks each time, so
        # that the first sample of one that takes over covers a single interval.
        cpu = require("psutil").cpu_percent()
        if lock is None or lock.acquire():
            self._write("CPUUtilization", cpu)
            self._guarded(self._sample_disk)
            self._guarded(self._sample_memory)
            if not self._writers.keys().isdisjoint(GPU_UNITS):
                self._sample_gpus()

    def _write(self, name: str, value: float, *device_id: str) -> None:
        if writer := self._writers.get(name):
            writer.update(time.time(), float(value), ("Host", *device_id))

    def _sample_disk(self) -> None:
        disk = require("psutil").disk_usage("/")
        self._write("DiskAvailable", disk.free / _GB)
        self._write("DiskUsage", disk.used / _GB)
        self._write("DiskUtilization", disk.percent)

    def _sample_memory(self) -> None:
        memory = require("psutil").virtual_memory()
        self._write("MemoryAvailable", memory.available / _MB)
        self._write("MemoryUsed", memory.used / _MB)
        self._write("MemoryUtilization", memory.percent)

    def _sample_gpus(self) -> None:
        try:
            nvml = import_module("pynvml")
        except ImportError:
            return
        with self._nvml_query(nvml, "The GPUs"):
            nvml.nvmlInit()
            try:
                for index in range(nvml.nvmlDeviceGetCount()):
                    with self._nvml_query(nvml, f"GPU {index}"):
                        self._sample_gpu(nvml, nvml.nvmlDeviceGetHandleByIndex(index), str(index))
            finally:
                nvml.nvmlShutdown()

    def _sample_gpu(self, nvml: Any, device: object, index: str) -> None:
        with self._nvml_query(nvml, f"The memory of GPU {index}"):
            memory = nvml.nvmlDeviceGetMemoryInfo(device)
            self._write("GPUMemoryUtilization", 100 * memory.used / memory.total, index)
            self._write("GPUMemoryUsed", memory.used / _MB, index)
        with self._nvml_query(nvml, f"The utilization of GPU {index}"):
            self._write("GPUUtilization", nvml.nvmlDeviceGetUtilizationRates(device).gpu, index)

    @contextmanager
    def _nvml_query(self, nvml: Any, what: str) -> Iterator[None]:
        """Report a query that fails, and go on to the next."""
        try:
            yield
        except nvml.NVMLError as error:
            message = f"{what} cannot be read: {error}."
            if error.value not in [getattr(nvml, name) for name in _NOT_AVAILABLE]:
                self._metrics.faults.report("system_metrics_error", message)
            elif message not in self._warned:
                self._warned.add(message)
                warn(f"{message} The other system metrics go on.")
