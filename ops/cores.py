"""How much of the machine this process may use. It imports no back end, since ranks divide the cores first."""

import math
import os
import sys
from pathlib import Path

import psutil


def control_group(*names: str) -> list[int]:
    """The numbers in whichever of a container's limit files exist; `max` and -1 mean no limit."""
    files = [Path("/sys/fs/cgroup", name) for name in names]
    return [int(word) for file in files if file.exists() for word in file.read_text().split() if word.isdigit()]


def usable_cores() -> int:
    """Physical cores within the affinity mask and the container's quota."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed]
        cores = len({file.read_text() if file.exists() else file for file in siblings})
    match control_group("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            cores = min(cores, math.ceil(quota / period))
    return cores


def held_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def free_memory() -> int:
    limits = control_group("memory.max", "memory/memory.limit_in_bytes")
    held = held_memory()
    return min([psutil.virtual_memory().available, *(limit - held for limit in limits)])


def peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
