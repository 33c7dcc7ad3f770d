import os

import pytest

from bulkhead_kernels.cpu import usable_cores
from bulkhead_kernels.cpu.cores import cores_within_limits

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "350000 100000\n"}, 3),
        ("0::/", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/", {"cpu.max": "what 0\n"}, 8),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000\n", "pod/box/cpu.max": "400000 100000\n"}, 2),
        ("0::/unseen/from/inside", {"cpu.max": "400000 100000\n"}, 4),
        ("4:memory:/box\n3:cpu,cpuacct:/box", {**V1, "cpu/cpu.cfs_quota_us": "500000\n"}, 5),
        ("3:cpu,cpuacct:/", {**V1, "cpu/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_tightest_cgroup_limit_counts(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores_within_limits(8, tmp_path / "membership", tmp_path) == expected


def test_affinity_counts():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
