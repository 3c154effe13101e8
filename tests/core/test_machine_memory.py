"""Limits follow the cgroup, in trees as Linux lays them out."""

import math
import os

import pytest

from featurestore._base import memory

GB = 1 << 30
UNLIMITED_V1 = 9223372036854771712
V2 = "30 24 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "40 36 0:36 {root} {mount} rw,relatime - cgroup cgroup rw,memory\n"
OTHER_MOUNTS = (
    "24 1 8:1 / /media/caf\\040x rw - ext4 /dev/sda1 rw\n"
    "25 24 0:5 / /tmp rw shared:1 master:2 - tmpfs  rw\n"
    "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
)
TREES = {
    "docker, v2": (V2, "/", "0::/", {"": GB}, GB),
    "docker, v1": (V1, "/docker/ab", "4:memory:/docker/ab\n0::/", {"": GB}, GB),
    "a group inside docker, v1": (V1, "/d/ab", "4:memory:/d/ab/x", {"": 2 * GB, "x": GB}, GB),
    "a namespace below the mount's root": (V2, "/..", "0::/", {"": GB}, GB),
    "SLURM, v2": (
        V2, "/", "0::/slurm/job_7/step_0/task_0",
        {"slurm/job_7": GB, "slurm/job_7/step_0": "max", "slurm/job_8": 5}, GB,
    ),
    "SLURM, v1": (
        V1, "/", "5:cpu:/other\n4:memory:/slurm/job_7/step_0",
        {"": UNLIMITED_V1, "slurm/job_7": 2 * GB, "slurm/job_7/step_0": GB, "other": 5}, GB,
    ),
    "a name with colons": (V2, "/", "0::/pod:cri:ab", {"pod:cri:ab": GB}, GB),
    "no limit": (V2, "/", "0::/user.slice", {"user.slice": "max"}, math.inf),
}  # fmt: skip


@pytest.mark.parametrize("tree", TREES)
def test_the_lowest_limit_above_the_process_counts(tmp_path, tree):
    line, root, groups, limits, expected = TREES[tree]
    mount = tmp_path / "mount"
    for folder, limit in limits.items():
        (mount / folder).mkdir(parents=True, exist_ok=True)
        name = "memory.max" if line is V2 else "memory.limit_in_bytes"
        (mount / folder / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(OTHER_MOUNTS + line.format(root=root, mount=mount))
    assert memory.cgroup_limit(tmp_path) == expected


def test_a_system_without_proc_has_no_limit(tmp_path):
    assert memory.cgroup_limit(tmp_path / "missing") == math.inf


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="needs sysconf")
@pytest.mark.parametrize("limit", [1 << 20, UNLIMITED_V1])
def test_the_lower_of_the_host_and_the_cgroup_counts(monkeypatch, limit):
    monkeypatch.setattr(memory, "cgroup_limit", lambda process: limit)
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert memory.machine_memory.__wrapped__() == min(host, limit)
