"""The limits that Linux control groups put on this process, as containers and Slurm set them."""

import contextlib
import functools
import math
from pathlib import Path

_PROCESS = Path("/proc/self")

# For versions 2 and 1: the limit, the usage, and the part of the usage that is only a file cache
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)
_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")


@functools.cache
def _folders(process: Path, controller: str) -> list[Path]:
    """Those of this process's group and of the groups above it, since each one's limit holds."""
    try:
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
    except OSError:
        return []
    folders = []
    for _, _, _, root, mount_point, *_, kind, _, options in mounts:
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options.split(",")):
            continue
        for _, controllers, group in groups:
            if (controller if kind == "cgroup" else "") in controllers.split(","):
                below = (
                    Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                )
                folders += [mount_point / level for level in (below, *below.parents)]
    return folders


def free_memory() -> float:
    """The bytes that the tightest group has left. Other processes of a group use its share too."""
    free = math.inf
    for folder in _folders(_PROCESS, "memory"):
        for limit_file, usage_file, caches in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # A file is absent, or says "max".
                limit, usage = (int((folder / x).read_text()) for x in (limit_file, usage_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, limit - usage + sum(int(counts.get(name, 0)) for name in caches))
    return free


@functools.cache
def cpu_quota() -> float:
    """How many cores' worth of time the tightest group may use."""
    cores = math.inf
    for folder in _folders(_PROCESS, "cpu"):
        for files in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # A file is absent, or says "max".
                quota, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores
