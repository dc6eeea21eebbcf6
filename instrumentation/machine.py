"""Readings of a rank's machine, taken by the background thread. NVML is no part of CUDA, so it disturbs no capture."""

import resource
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

_THROTTLES = {0x4: "sw_power_cap", 0x8: "hw_slowdown", 0x20: "sw_thermal", 0x40: "hw_thermal", 0x80: "hw_power_brake"}
_CGROUP_FILES = (("memory.max", "anon", "shmem"), ("memory.limit_in_bytes", "total_rss", "total_shmem"))


class Machine:
    """`thread` is the training thread's native id. A GPU is known by its UUID, since NVML numbers all of a node's."""

    def __init__(self, thread: int, gpu_uuid: str | None) -> None:
        self.thread = thread
        self._process, self._gpu = psutil.Process(), _open_gpu(gpu_uuid) if gpu_uuid else None
        self._waited_by_last_step = cpu_wait_s(thread)
        self._last_reading = (time.monotonic(), self._waited_by_last_step, psutil.cpu_times())

    def step_figures(self) -> dict[str, Any]:
        """For `rank_steps`. Mapped files, such as token shards, grow a healthy job's RSS, so they are left out."""
        memory, waited_s = self._process.memory_info(), cpu_wait_s(self.thread)
        since, self._waited_by_last_step = self._waited_by_last_step, waited_s
        peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        rss = memory.rss - getattr(memory, "shared", 0)
        return {"cpu_wait_s": max(waited_s - since, 0), "rss_bytes": rss, "peak_rss_bytes": peak_rss}

    def read(self) -> dict[str, Any]:
        """For `machine`. Shares are of the time since the reading before."""
        (then, waited_before_s, cpu_before), cpu = self._last_reading, psutil.cpu_times()
        now, waited_s, _ = self._last_reading = (time.monotonic(), cpu_wait_s(self.thread), cpu)
        total = sum(cpu) - sum(cpu_before)
        reading = {
            "cpu_wait_pct": min(100 * max(waited_s - waited_before_s, 0) / (now - then), 100),
            "host_cpu_pct": 100 * (1 - (cpu.idle - cpu_before.idle) / total) if total else None,
        }
        return reading | (_read_gpu(self._gpu) if self._gpu else {})


def _open_gpu(uuid: str) -> Any:
    if not find_spec("pynvml"):  # A job may have its own PyTorch, and moescope without the extra `train`.
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:  # Another maker's GPU, or a MIG slice.
        return None


def _read_gpu(gpu: Any) -> dict[str, Any]:
    import pynvml as nvml

    def throttles() -> str | None:
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        return ",".join(name for bit, name in _THROTTLES.items() if reasons & bit) or None

    def errors(kind: int) -> int:
        return nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC)

    questions = {
        "sm_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "max_sm_clock_mhz": lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "memory_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "power_limit_w": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
        "temperature_c": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "throttle": throttles,
        "corrected_errors": lambda: errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "uncorrected_errors": lambda: errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    }
    reading = {}
    for column, ask in questions.items():
        with suppress(nvml.NVMLError):  # Not every GPU has every sensor.
            reading[column] = ask()
    return reading


def cpu_wait_s(native_thread: int) -> float:
    """The total time that a thread has spent runnable, waiting for a core. psutil does not offer it."""
    try:
        return int(Path(f"/proc/self/task/{native_thread}/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def host_memory() -> tuple[float, int]:
    """The used share of the node's memory or of a cgroup's limit, whichever is fuller, and the lower size."""
    node = psutil.virtual_memory()
    pools = [(node.total - node.available, node.total), *_cgroups()]
    return round(max(used / size for used, size in pools), 4), min(size for _, size in pools)


def _cgroups() -> list[tuple[int, int]]:
    """Each limit above this process, with what is in use of it but the page cache. A scheduler limits the whole job."""
    folders = []
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            if controllers in ("", "memory"):
                folders += [Path("/sys/fs/cgroup", controllers, level) for level in (group, *group.parents)]
    pools = []
    for folder in folders:
        for limit, private, shared in _CGROUP_FILES:
            with suppress(OSError, KeyError, ValueError):  # No limit is the word "max".
                size = int((folder / limit).read_text())
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                pools += [(int(used[private]) + int(used[shared]), size)] if size else []
    return pools
