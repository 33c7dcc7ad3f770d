"""How many cores this process may keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The cores in the affinity mask, or the cgroup's CPU limit if that is lower."""
    return cores_within_limits(
        len(os.sched_getaffinity(0)), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    )


def cores_within_limits(cores: int, membership: Path, mount: Path) -> int:
    # Rounded down: a thread that runs past the quota gets the whole group throttled.
    for folder in _groups(membership, mount):
        match _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        ):
            case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def _groups(membership: Path, mount: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors. A container may see its own group as the root."""
    yield mount
    for entry in _words(membership):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield mount / ("cpu" if controllers else "") / folder


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
