"""How many workers this process can use."""

import contextlib
import os

from tokcli.errors import UsageError, quote
from tokcli.storage.files import read_start

_CGROUPS = "/sys/fs/cgroup"
# A worker and its background thread each reserve a stack and one of malloc's arenas, though they touch little of it.
_ADDRESS_SPACE_EACH = 160 << 20
_ADDRESS_SPACE_KEPT = 450 << 20  # for the word cache and a long document


def worker_count(jobs: int | None) -> int:
    """Return `jobs`, or else the usable CPUs; but no more than a limit on address space has room for."""
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise UsageError(f"--jobs cannot be {quote(jobs)}; give 1 or more")
    count = jobs or usable_cpus()
    return count if count == 1 else max(min(count, _address_space_left() // _ADDRESS_SPACE_EACH), 1)


def usable_cpus(cgroups: str = _CGROUPS, membership: str = "/proc/self/cgroup") -> int:
    """A container sees all of its host's CPUs, so the quotas of its control group and those above it count too."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return count if count == 1 else min(count, _quota(cgroups, membership) or count)


def _quota(cgroups: str, membership: str) -> int | None:
    quotas = []
    for line in os.fsdecode(read_start(membership, 1 << 16)).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names, parts = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",), group.split("/")
        for depth in range(1, len(parts) + 1):
            directory = os.path.join(cgroups, "cpu" if controllers else "", *parts[:depth])
            words = b" ".join(read_start(os.path.join(directory, name), 64) for name in names).split()
            if len(words) == 2 and all(map(bytes.isdigit, words)):  # no quota is spelled "max" or -1
                quotas.append(max(-(-int(words[0]) // int(words[1])), 1))
    return min(quotas, default=None)


def _address_space_left() -> int:
    with contextlib.suppress(ImportError):
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            pages = int((read_start("/proc/self/statm", 64).split() or [b"0"])[0])
            return limit - pages * resource.getpagesize() - _ADDRESS_SPACE_KEPT
    return 1 << 62
