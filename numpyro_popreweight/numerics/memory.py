"""How much more memory this process may take."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name, for versions 2 and 1: the limit, the use, and the part of that which the kernel can drop.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes() -> int:
    """The least that the machine, the process's limits and its container or batch job leave."""
    limits = (*_left_by_rlimits(), *_left_by_cgroups()) if sys.platform == "linux" else ()
    return max(min([psutil.virtual_memory().available, *limits]), 1)


def _left_by_rlimits() -> Iterator[int]:
    process = psutil.Process()
    for kind, used in ((psutil.RLIMIT_AS, process.memory_info().vms), (psutil.RLIMIT_DATA, process.memory_info().data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - used


def _left_by_cgroups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, use, cache = _FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / x for x in (own, *own.parents)):
            try:
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int((folder / use).read_text()) + int(counts.get(cache, 0))
            except (OSError, ValueError):  # This group is hidden from us, or has no limit.
                continue
