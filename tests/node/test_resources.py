"""A node offers what its cgroups allow, not the whole machine."""

import pytest

from hirsel.node.host_limits import usable_memory, usable_millicpus

VERSION_2 = (
    "0::/job/step\n",
    {"job/memory.max": "1048576", "job/step/memory.max": "max", "job/cpu.max": "100000 100000"},
)
VERSION_1 = (
    "4:memory:/job/step\n3:cpu,cpuacct:/job\n",
    {
        "memory/job/memory.limit_in_bytes": "1048576",
        "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
        "cpu/job/cpu.cfs_quota_us": "50000",
        "cpu/job/cpu.cfs_period_us": "50000",
    },
)


@pytest.mark.parametrize(("membership", "files"), [VERSION_1, VERSION_2])
def test_the_tightest_limit_above_the_process_counts(tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    where = str(tmp_path), str(tmp_path / "membership")

    assert (usable_memory(*where), usable_millicpus(*where)) == (2**20, 1000)
