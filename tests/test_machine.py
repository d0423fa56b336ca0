"""Limits from cgroups, in stand-in files."""

import os

import pytest

from kbuild.machine import free_memory, usable_cores

CACHE = "active_file 30\ninactive_file 20\ntotal_active_file 30\ntotal_inactive_file 20\n"


def cgroup(root, controllers, files):
    """The process is in a group with no limit, inside one with these files."""
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text(f"4:{controllers}:/pod/job\n")
    group = root / "sys/fs/cgroup" / controllers / "pod"
    (group / "job").mkdir(parents=True)
    for name, text in files.items():
        (group / name).write_text(text)
        (group / "job" / name).write_text("max")
    return str(root)


@pytest.mark.parametrize(
    ("controllers", "files", "free"),
    [
        ("", {"memory.max": "1000", "memory.high": "max", "memory.current": "700"}, 350),
        ("", {"memory.max": "1000", "memory.high": "800", "memory.current": "700"}, 150),
        ("memory", {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700"}, 350),
    ],
)
def test_page_cache_is_free_and_the_tightest_limit_counts(tmp_path, controllers, files, free):
    assert free_memory(cgroup(tmp_path, controllers, files | {"memory.stat": CACHE})) == free


@pytest.mark.parametrize(
    ("controllers", "files", "cores"),
    [
        ("", {"cpu.max": "200000 100000"}, 2),
        ("", {"cpu.max": "50000 100000"}, 1),
        ("", {"cpu.max": "max 100000"}, 96),
        ("cpu,cpuacct", {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}, 3),
        ("cpu", {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, monkeypatch, controllers, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    assert usable_cores(cgroup(tmp_path, controllers, files)) == cores
