"""The machine's metrics. The GPUs are a stand-in for nvidia-ml-py, with its names."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from support import eventually

ERRORS = {
    "NVML_ERROR_NOT_SUPPORTED": 3,
    "NVML_ERROR_NO_PERMISSION": 4,
    "NVML_ERROR_DRIVER_NOT_LOADED": 9,
    "NVML_ERROR_LIBRARY_NOT_FOUND": 12,
    "NVML_ERROR_GPU_IS_LOST": 15,
    "NVML_ERROR_LIB_RM_VERSION_MISMATCH": 18,
}


class NVMLError(Exception):
    def __init__(self, name):
        super().__init__(name)
        self.value = ERRORS[f"NVML_ERROR_{name}"]


def fail_for_the_first_gpu(nvml, query, error):
    working = getattr(nvml, query)

    def failing(*gpu):
        if gpu in [(), (0,)]:
            raise NVMLError(error)
        return working(*gpu)

    setattr(nvml, query, failing)


@pytest.fixture
def nvml(monkeypatch):
    calls = []
    module = SimpleNamespace(
        calls=calls,
        NVMLError=NVMLError,
        nvmlInit=lambda: calls.append("init"),
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=2 ** (30 + gpu), total=2**33),
        nvmlDeviceGetUtilizationRates=lambda gpu: SimpleNamespace(gpu=60 + 10 * gpu),
        **ERRORS,
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


def sampled(made):
    """Return a scrape of exactly one whole sample."""
    eventually(lambda: made.scrape().series("MemoryUtilization"))
    # Closing waits for the sample to end. The recorder stays open, because a scrape would start a
    # closed one again, and it would take a second sample.
    made.exporter.close()
    return made.scrape()


def test_the_units_are_powers_of_1024(rig):
    scrape = sampled(rig(mode="prometheus", system=True))
    disk, memory = psutil.disk_usage("/"), psutil.virtual_memory()
    total = scrape.total("DiskUsage") + scrape.total("DiskAvailable")
    assert total == pytest.approx((disk.used + disk.free) / 2**30, rel=0.01)
    percent = 100 * (1 - scrape.total("MemoryAvailable") * 2**20 / memory.total)
    assert scrape.total("MemoryUtilization") == pytest.approx(percent, abs=0.1)


def test_each_gpu_is_sampled(rig, nvml):
    scrape = sampled(rig(mode="prometheus", system=True))
    assert scrape.by("GPUMemoryUsed", "DeviceId") == {"0": 1024, "1": 2048}
    assert scrape.by("GPUMemoryUtilization", "DeviceId") == {"0": 12.5, "1": 25}
    assert 'GPUUtilization{Level="Host",DeviceId="1",Hostname="h",} 70.0\n' in scrape.text
    assert nvml.calls[:2] == ["init", "shutdown"]


@pytest.mark.parametrize(
    ("query", "error", "with_memory", "with_utilization", "is_a_drop"),
    [
        ("nvmlDeviceGetUtilizationRates", "NOT_SUPPORTED", "01", "1", False),  # A GPU in MIG mode
        ("nvmlDeviceGetMemoryInfo", "NO_PERMISSION", "1", "01", False),
        ("nvmlDeviceGetMemoryInfo", "GPU_IS_LOST", "1", "01", True),
        ("nvmlDeviceGetHandleByIndex", "GPU_IS_LOST", "1", "1", True),
        ("nvmlInit", "LIBRARY_NOT_FOUND", "", "", False),
        ("nvmlInit", "LIB_RM_VERSION_MISMATCH", "", "", True),
    ],
)
def test_a_failed_query_is_told_and_costs_only_its_own_samples(
    rig, nvml, caplog, query, error, with_memory, with_utilization, is_a_drop
):
    fail_for_the_first_gpu(nvml, query, error)
    made = rig(mode="prometheus", system=True)
    scrape = sampled(made)
    assert scrape.by("GPUMemoryUsed", "DeviceId").keys() == set(with_memory)
    assert scrape.by("GPUUtilization", "DeviceId").keys() == set(with_utilization)
    assert made.dropped() == ({"system_metrics_error": 1} if is_a_drop else {})
    eventually(lambda: f"cannot be read: {error}." in caplog.text)


def test_what_a_gpu_does_not_have_is_told_once(rig, nvml, caplog):
    fail_for_the_first_gpu(nvml, "nvmlDeviceGetUtilizationRates", "NOT_SUPPORTED")
    made = rig(mode="prometheus", system=True)
    for samples in (1, 2):
        made.recorder.start()
        eventually(lambda samples=samples: nvml.calls.count("shutdown") >= samples)
        made.recorder.close()
    eventually(lambda: "The utilization of GPU 0 cannot be read" in caplog.text)
    assert caplog.text.count("cannot be read") == 1
