"""The machine's metrics. The GPUs are a stand-in for nvidia-ml-py, with its names."""

import sys
from types import SimpleNamespace

import psutil
import pytest

from support import eventually


class NVMLError(Exception):
    pass


def refuse(*args):
    raise NVMLError("Not Supported")


@pytest.fixture
def nvml(monkeypatch):
    calls = []
    module = SimpleNamespace(
        calls=calls,
        NVMLError=NVMLError,
        nvmlInit=lambda: calls.append("init"),
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index + 1,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=gpu * 2**30, total=8 * 2**30),
        nvmlDeviceGetUtilizationRates=lambda gpu: refuse() if gpu == 1 else SimpleNamespace(gpu=70),
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


def sampled(made):
    eventually(lambda: made.scrape().series("MemoryUtilization"))
    made.recorder.close()
    return made.scrape()


def test_the_units_are_powers_of_1024(rig):
    scrape = sampled(rig(mode="prometheus", system=True))
    disk, memory = psutil.disk_usage("/"), psutil.virtual_memory()
    total = scrape.total("DiskUsage") + scrape.total("DiskAvailable")
    assert total == pytest.approx((disk.used + disk.free) / 2**30, rel=0.01)
    percent = 100 * (1 - scrape.total("MemoryAvailable") * 2**20 / memory.total)
    assert scrape.total("MemoryUtilization") == pytest.approx(percent, abs=0.1)


def test_each_gpu_gives_what_it_can(rig, nvml):
    made = rig(mode="prometheus", system=True)
    scrape = sampled(made)
    assert scrape.by("GPUMemoryUsed", "DeviceId") == {"0": 1024, "1": 2048}
    assert scrape.by("GPUMemoryUtilization", "DeviceId") == {"0": 12.5, "1": 25}
    assert 'GPUUtilization{Level="Host",DeviceId="1",Hostname="h",} 70.0\n' in scrape.text
    assert nvml.calls[:2] == ["init", "shutdown"]
    assert made.dropped().keys() == {"system_metrics_error"}


def test_no_driver_is_no_fault(rig, nvml):
    nvml.nvmlInit = refuse
    made = rig(mode="prometheus", system=True)
    assert not sampled(made).series("GPUMemoryUsed")
    assert made.dropped() == {}
