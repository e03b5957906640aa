"""The host memory that this process can still use."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller name, which is empty in cgroup v2."""


def get_available_memory() -> int:
    """Return the available bytes of the machine, or fewer under the limit of a container or a batch job."""
    import psutil

    resident_bytes = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - resident_bytes for limit in _read_cgroup_limits())])


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's Linux control group and of its ancestors, which psutil ignores."""
    limits = []
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if file_name := CGROUP_LIMIT_FILES.get(controller):
            for directory in (path := PurePosixPath(group.lstrip("/")), *path.parents):
                # A group without a limit has no file, or the text "max".
                with suppress(OSError, ValueError):
                    limits.append(int((CGROUP_ROOT / controller / directory / file_name).read_text()))
    return limits
