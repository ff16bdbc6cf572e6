"""vGPUs of the kernel's sample mdev drivers, and the stand-in sysfs held to what that kernel answers.

The guests take minutes, so they need HIRSEL_SLOW_TESTS=1, and first `python3 -m tests.rigs.mdev_samples`.
"""

import json
import subprocess
from pathlib import Path

import pytest

from rigs import mdev_samples
from rigs.guest_kernel import Guest
from rigs.needs import need, slow
from rigs.pools import PYTHON
from rigs.sysfs import V100

PROGRAMS = Path(__file__).parent / "programs"
UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"
ANSWERS = {
    "files": ["available_instances", "create", "description", "device_api", "devices", "name"],
    "read create": "EACCES",
    "write a count": "EACCES",
    "bad UUID": "EINVAL",
    "short UUID": "EINVAL",
    "UUID and CRLF": "EINVAL",
    "capitals and any last byte": "ok",
    "listed": [[UUID], [UUID]],
    "its type": True,
    "modes": ["--w-------", "--w-------", "-r--r--r--"],
    "room taken": 1,
    "repeated UUID": "EEXIST",
    "fill": ["ok"],
    "full": ["0\n", "EUSERS"],
    "repeated UUID when full": "EEXIST",
    "remove with a word": "EINVAL",
    "remove with 0": ["ok", True],
    "remove with 0x2": ["ok", False],
    "remove the rest": ["ok"],
    "remove again": "ENOENT",
    "room is back": True,
}
"""These are the answers for a driver that leaves the counting to the kernel, as mdpy does."""


def test_the_stand_in_answers_as_the_kernel_does(sysfs):
    sysfs.add_mdev_card("0000:3b:00.0", V100)

    words = PYTHON, PROGRAMS / "sysfs_answers.py", sysfs.path, "0000:3b:00.0", "nvidia-358"

    assert json.loads(subprocess.check_output(words)) == ANSWERS


@slow
@pytest.mark.timeout(3600)
def test_real_vgpus_are_leased_counted_and_released_and_outlast_a_crash_and_a_reboot(tmp_path):
    need(mdev_samples.is_available(), mdev_samples.MISSING)
    modules, life = ["vfio_iommu_type1", *mdev_samples.MODULES], PROGRAMS / "vgpu_life.py"

    with Guest(tmp_path / "first", modules, memory_mib=1024) as first:
        mdpy, mtty = (
            json.loads(first.run(PYTHON, PROGRAMS / "sysfs_answers.py", "/sys", *kind).stdout)
            for kind in (("mdpy", "mdpy-vga"), ("mtty", "mtty-2"))
        )
        first.run(PYTHON, life, "before_reboot", first.shared, timeout=1800)
    with Guest(tmp_path / "second", modules, memory_mib=1024) as second:
        for name in ("made.json", "home.tar"):
            (first.shared / name).rename(second.shared / name)
        second.run(PYTHON, life, "after_reboot", second.shared, timeout=1800)

    assert mdpy == ANSWERS
    files = [name for name in ANSWERS["files"] if name != "description"]
    assert mtty == ANSWERS | {"files": files, "full": ["0\n", "ENOSPC"]}
