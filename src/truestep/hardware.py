"""The cores and memory that this process may really use, which in a container is not what the host has."""

import ctypes
import gc
import os
import resource
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from truestep.config import MTP, SELF, EngineConfig
from truestep.errors import ConfigError

_ROOT = Path("/")
_CPU = "sys/devices/system/cpu/cpu{}"
_ASSUMED_MEMORY = 4 << 30


class Domain(NamedTuple):
    """Threads on cores that share a last-level cache."""

    threads: int
    node: int
    cpus: list[int]


def usable_cpus(root: Path = _ROOT) -> int:
    """How many compute threads can run flat out: one for each physical core, within any CPU quota."""
    if sys.platform == "darwin" and (cores := _performance_cores()):
        return cores
    quotas = [quota for group in _cgroups(root, "cpu") if (quota := _cpu_quota(group)) is not None]
    return max(1, min([_count_cores(root, _allowed_cpus()), *quotas]))


def thread_count(config: EngineConfig) -> int:
    return config.threads or usable_cpus()


def domains(threads: int, root: Path = _ROOT) -> list[Domain]:
    """Where to keep the threads; nowhere, unless they take every core of several domains.

    With fewer threads, other processes are meant to run too, and all of them would pick the same cores.
    """
    sharing: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for cpu in _allowed_cpus():
        folder = root / _CPU.format(cpu)
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        sharing[node, _read(folder / "cache/index3/shared_cpu_list")].append(cpu)
    ends = list(accumulate((_count_cores(root, cpus) for cpus in sharing.values()), initial=0))
    if len(sharing) == 1 or threads < ends[-1]:
        return []
    return [
        Domain(threads * last // ends[-1] - threads * first // ends[-1], node, cpus)
        for ((node, _), cpus), (first, last) in zip(sharing.items(), pairwise(ends), strict=True)
    ]


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that this process can still take without swapping or being killed. Page cache counts as free."""
    headrooms = [room for group in _cgroups(root, "memory") if (room := _headroom(group)) is not None]
    return max(0, min([_host_memory(root), *headrooms]))


def resident_memory() -> int:
    if pages := _read(_ROOT / "proc/self/statm").split():
        return int(pages[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS tells only the peak


def return_free_memory() -> None:
    """Give the system what an unloaded model left in Python's cycles and in glibc's heaps."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def weights_in_memory(config: EngineConfig, weight_bytes: int, draft_bytes: int = 0) -> tuple[int, int]:
    """The served model's and the draft's, with room for an update's copy."""
    copies = 2 if config.enable_updates else 1
    own_draft = config.speculate in (SELF, MTP)  # a separate draft model is never updated
    return copies * weight_bytes, copies * draft_bytes if own_draft else draft_bytes


def room_after_weights(config: EngineConfig, available: int, weight_bytes: int, draft_bytes: int = 0) -> int:
    """Refuses, before any are loaded, weights that will not fit."""
    served_bytes, draft_bytes = weights_in_memory(config, weight_bytes, draft_bytes)
    allowed = int(available * config.max_memory_utilization)
    if served_bytes + draft_bytes >= allowed:
        twice = ", twice to allow updates," if config.enable_updates else ","
        draft = f" and the draft model {mebibytes(draft_bytes)}," if draft_bytes else ""
        raise ConfigError(
            f"the weights need {mebibytes(weight_bytes)}{twice}{draft} but --max-memory-utilization "
            f"{config.max_memory_utilization} of the available {mebibytes(available)} is {mebibytes(allowed)}"
        )
    return allowed - served_bytes - draft_bytes


def _allowed_cpus() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0) if affinity else range(os.cpu_count() or 1))


def _count_cores(root: Path, cpus: list[int]) -> int:
    # Hyperthreads share their core's vector units, so a second thread there adds only waiting.
    return len({_read(root / _CPU.format(cpu) / "topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def _performance_cores() -> int | None:
    """On Apple's chips, whose efficiency cores would keep the others waiting in every round."""
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    answer = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return int(answer) if answer.isdecimal() else None


def _cpu_quota(group: Path) -> int | None:
    """Whole CPUs, rounded down: a thread too many gets all of them throttled in mid-step."""
    quota, _, period = _read(group / "cpu.max").partition(" ")
    if not quota:
        quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
    # No quota is "max" in v2 and -1 in v1.
    return int(quota) // int(period) if quota.isdecimal() and period.isdecimal() and int(period) else None


def _host_memory(root: Path) -> int:
    if sys.platform == "darwin":
        import psutil

        return int(psutil.virtual_memory().available)
    kib = _table(root / "proc/meminfo")
    if "MemAvailable" in kib:
        return kib["MemAvailable"] * 1024
    if "MemFree" in kib:
        return (kib["MemFree"] + kib.get("Active(file)", 0) + kib.get("Inactive(file)", 0)) * 1024
    try:
        # Without /proc, only the total is known.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, OSError, ValueError):
        return _ASSUMED_MEMORY


def _headroom(group: Path) -> int | None:
    stat = _table(group / "memory.stat")
    # Beyond memory.high a process lives, but crawls.
    limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    if "hierarchical_memory_limit" in stat:  # v1 also tells the limits of ancestors that we cannot see
        limits.append(stat["hierarchical_memory_limit"])
    if not limits:
        return None
    used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
    # Not "cache" or "file": those include shared memory, which cannot be dropped. In v1, only the
    # total_ counts include child groups, as the usage does.
    cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return min(limits) - max(0, used - cache)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in v1 and v2. Some may not exist."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for top, folder in _mounts(root, controller if controllers else None):
            # A container mounts its own group as the top, yet may be told its path on the host.
            group = PurePosixPath(path)
            inside = group.is_relative_to(top) and ".." not in group.parts
            below = group.relative_to(top) if inside else PurePosixPath()
            yield from (root / folder.lstrip("/") / level for level in (below, *below.parents))


def _mounts(root: Path, controller: str | None) -> list[tuple[str, str]]:
    """The top group and the folder of each mount of a v1 controller, or of v2 for None."""
    mounts = []
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and controller in options) or (kind == "cgroup2" and controller is None):
            top, folder = mount.split(" ")[3:5]
            mounts.append((top, folder))
    return mounts or [("/", f"/sys/fs/cgroup/{controller or ''}")]


def _numbers(folder: Path, *names: str) -> list[int]:
    return [int(text) for name in names if (text := _read(folder / name)).isdecimal()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
