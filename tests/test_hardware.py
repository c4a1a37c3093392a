import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from truestep.hardware import available_memory, domains, usable_cpus

MIB = 1 << 20
GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Writes the files of a host that has 8 CPUs and 16 GiB available."""
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(files):
        meminfo = f"MemTotal: {32 * MIB} kB\nMemFree: {MIB} kB\nMemAvailable:  {16 * MIB} kB"
        for name, content in ({"proc/meminfo": meminfo} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return write


def v1(path, top="/"):
    """v1 controllers beside an empty v2 tree, as systemd mounts them."""
    return {
        "proc/self/cgroup": f"9:name=systemd:/\n4:memory:{path}\n3:cpuset:/\n1:cpu,cpuacct:{path}\n0::/",
        "proc/self/mountinfo": (
            "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
            f"37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
            f"40 36 0:36 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
            "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
        ),
    }


def v1_group(path, quota=-1, limit=V1_UNLIMITED, used=0, stat=""):
    return {
        f"sys/fs/cgroup/cpu,cpuacct/{path}/cpu.cfs_quota_us": quota,
        f"sys/fs/cgroup/cpu,cpuacct/{path}/cpu.cfs_period_us": 100_000,
        f"sys/fs/cgroup/memory/{path}/memory.limit_in_bytes": limit,
        f"sys/fs/cgroup/memory/{path}/memory.usage_in_bytes": used,
        f"sys/fs/cgroup/memory/{path}/memory.stat": stat,
    }


def v2(path, top="/"):
    return {
        "proc/self/cgroup": f"0::{path}",
        "proc/self/mountinfo": f"30 23 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
    }


def v2_group(path, quota="max", limit="max", used=0, stat=""):
    return {
        f"sys/fs/cgroup/{path}/cpu.max": f"{quota} 100000",
        f"sys/fs/cgroup/{path}/memory.max": limit,
        f"sys/fs/cgroup/{path}/memory.high": "max",
        f"sys/fs/cgroup/{path}/memory.current": used,
        f"sys/fs/cgroup/{path}/memory.stat": stat,
    }


versions = pytest.mark.parametrize(("member", "group"), [(v1, v1_group), (v2, v2_group)])


@versions
def test_without_limits_the_host_decides(host, member, group):
    root = host(member("/a") | group("a"))
    assert (usable_cpus(root), available_memory(root)) == (8, 16 * GIB)


@versions
@pytest.mark.parametrize(("quota", "cpus"), [(10_000, 1), (100_000, 1), (250_000, 2), (6_400_000, 8)])
def test_a_cpu_quota(host, member, group, quota, cpus):
    assert usable_cpus(host(member("/a") | group("a", quota=quota))) == cpus


@versions
@pytest.mark.parametrize(
    ("limit", "used", "free"), [(2 * GIB, 512 * MIB, 1536 * MIB), (GIB, 2 * GIB, 0), (64 * GIB, 0, 16 * GIB)]
)
def test_a_memory_limit(host, member, group, limit, used, free):
    assert available_memory(host(member("/a") | group("a", limit=limit, used=used))) == free


@versions
def test_an_ancestor_may_be_tighter(host, member, group):
    parent = group("a", quota=200_000, limit=8 * GIB, used=7 * GIB)
    root = host(member("/a/b/c") | parent | group("a/b") | group("a/b/c", quota=400_000, limit=2 * GIB))
    assert (usable_cpus(root), available_memory(root)) == (2, GIB)


@versions
@pytest.mark.parametrize(
    ("path", "top", "folder"),
    [
        ("/", "/", "."),
        ("/docker/abc", "/docker/abc", "."),
        ("/docker/abc/job", "/docker/abc", "job"),
        ("/docker/abc", "/", "."),
        ("/elsewhere", "/docker/abc", "."),
        ("/../../other", "/", "."),
    ],
)
def test_a_container_sees_only_part_of_the_tree(host, member, group, path, top, folder):
    root = host(member(path, top) | group(folder, quota=100_000, limit=2 * GIB))
    assert (usable_cpus(root), available_memory(root)) == (1, 2 * GIB)


def test_page_cache_is_free_but_shared_memory_is_not_v1(host):
    stat = f"active_file 0\ntotal_cache {2 * GIB}\ntotal_active_file {GIB}\ntotal_inactive_file {512 * MIB}"
    assert (
        available_memory(host(v1("/a") | v1_group("a", limit=2 * GIB, used=2 * GIB, stat=stat))) == 1536 * MIB
    )


def test_page_cache_is_free_but_shared_memory_is_not_v2(host):
    stat = f"file {2 * GIB}\nshmem {512 * MIB}\nactive_file {GIB}\ninactive_file {512 * MIB}"
    assert (
        available_memory(host(v2("/a") | v2_group("a", limit=2 * GIB, used=2 * GIB, stat=stat))) == 1536 * MIB
    )


def test_the_limit_of_a_hidden_v1_ancestor(host):
    assert available_memory(host(v1("/") | v1_group(".", stat=f"hierarchical_memory_limit {GIB}"))) == GIB


def test_memory_high_is_a_limit(host):
    files = v2("/a") | v2_group("a", limit=2 * GIB) | {"sys/fs/cgroup/a/memory.high": GIB}
    assert available_memory(host(files)) == GIB


def test_without_mountinfo_the_usual_mount_is_tried(host):
    assert usable_cpus(host({"proc/self/cgroup": "0::/a"} | v2_group("a", quota=300_000))) == 3


@pytest.mark.parametrize(("mask", "cpus"), [(range(8), 4), ({3}, 1), ({0, 4}, 1), ({0, 1, 5}, 2)])
def test_the_affinity_mask_counts_physical_cores(host, monkeypatch, mask, cpus):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = host({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    assert usable_cpus(root) == cpus


def test_a_kernel_without_mem_available(host):
    assert available_memory(host({"proc/meminfo": "MemFree: 1024 kB\nInactive(file): 2048 kB"})) == 3 * MIB


def test_a_system_without_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": MIB, "SC_PAGE_SIZE": 16384}.get)
    assert (usable_cpus(tmp_path), available_memory(tmp_path)) == (6, 8 * GIB)


@pytest.mark.parametrize(("performance_cores", "cpus"), [("4\n", 4), ("", 6)])
def test_a_mac(tmp_path, monkeypatch, performance_cores, cpus):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=performance_cores))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 * GIB))
    assert (usable_cpus(tmp_path), available_memory(tmp_path), domains(6, tmp_path)) == (cpus, 5 * GIB, [])


def test_this_host():
    assert 1 <= usable_cpus() <= os.cpu_count()
    assert 0 < available_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def two_sockets():
    """Each has two cores, with a hyperthread each that is numbered after all the cores."""
    files = {}
    for cpu in range(8):
        folder, socket = f"sys/devices/system/cpu/cpu{cpu}", cpu % 4 // 2
        files[f"{folder}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}"
        files[f"{folder}/cache/index3/shared_cpu_list"] = ["0-1,4-5", "2-3,6-7"][socket]
        files[f"{folder}/node{socket}/cpulist"] = ""
    return files


def test_threads_are_kept_by_cache_and_node_only_if_they_take_every_core(host):
    root = host(two_sockets())
    assert domains(4, root) == [(2, 0, [0, 1, 4, 5]), (2, 1, [2, 3, 6, 7])]
    assert [domain.threads for domain in domains(7, root)] == [3, 4]
    assert domains(3, root) == []


def test_one_domain_leaves_the_threads_free(host):
    assert domains(8, host({})) == []
