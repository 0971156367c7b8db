"""How much of the machine this process may use. It imports no back end, since ranks divide the cores first."""

import ctypes
import math
import os
import re
import sys
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def limits(*names: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup that holds the process: a container, a Slurm job, a systemd slice.

    `max` and -1, which mean no limit, are left out.
    """
    folders: list[Path] = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        folders += [CGROUPS / controllers / group for group in (own, *own.parents)]
    files = [[folder / name for name in names if os.access(folder / name, os.R_OK)] for folder in folders]
    return [[int(word) for file in group for word in file.read_text().split() if word.isdigit()] for group in files]


def sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if it has no such."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def usable_cores() -> int:
    """Physical cores within the affinity mask and the cgroups' quotas. Of a Mac's, only the fastest kind."""
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "darwin":
        return sysctl("hw.perflevel0.physicalcpu") or cores
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed]
        cores = len({file.read_text() if file.exists() else file for file in siblings})
    quotas = limits("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def held_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def free_memory() -> int:
    memory, held = psutil.virtual_memory(), held_memory()
    if sys.platform == "darwin":  # psutil leaves out the pages that macOS would compress or drop to make room
        return max(memory.available, memory.total * sysctl("kern.memorystatus_level") // 100 - held)
    allowed = [limit - held for group in limits("memory.max", "memory.limit_in_bytes") for limit in group]
    return min([memory.available, *allowed])


def peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux" and (found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
        return int(found[1]) << 10  # ru_maxrss would start from the memory of the process that launched this one
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
