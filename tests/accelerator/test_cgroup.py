import math

import pytest

from zerocore.accelerator import cgroup


@pytest.fixture
def machine(tmp_path):
    """Lays out /proc/self/cgroup and the files under /sys/fs/cgroup, and returns the root."""

    def lay_out(membership, files):
        tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **tree}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return lay_out


def limits(root):
    return cgroup.core_limit(root), cgroup.memory_limit(root), cgroup.memory_left(root)


def test_v2_takes_the_tightest_ancestor_and_counts_cache_as_free(machine):
    files = {
        "job/cpu.max": "250000 100000",
        "job/memory.max": 1000,
        "job/memory.current": 900,
        "job/memory.stat": "anon 600\nshmem 50\ninactive_file 200\nactive_file 50",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": 800,
        "job/step/memory.current": 100,
    }
    assert limits(machine("0::/job/step", files)) == (2.5, 800, 350)


def test_v1_in_a_container_that_shows_only_its_own_group(machine):
    files = {
        "cpu/cpu.cfs_quota_us": 50_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 700,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
    }
    membership = "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/"
    assert limits(machine(membership, files)) == (0.5, 1000, 400)


def test_groups_without_limits(machine):
    files = {"memory.max": "max", "memory.current": 5}
    files |= {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    assert limits(machine("1:cpu:/\n0::/", files)) == (math.inf,) * 3


def test_a_system_without_cgroups(tmp_path):
    assert limits(tmp_path) == (math.inf,) * 3
