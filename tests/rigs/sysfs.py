"""A stand-in for sysfs on a host with vGPUs: a real FUSE file system, served by a process of its own.

    sysfs.add_mdev_card("0000:3b:00.0", V100)    # start processes with `sysfs.env` among their variables
    key = sysfs.create("0000:3b:00.0", 357)

A vGPU's key is its UUID or, with vendor VFIO, the address of its virtual function.
"""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rigs.needs import need
from rigs.pools import eventually
from rigs.sysfs_model import CONTROLLER_3D, NVIDIA, Type

V100 = (
    Type(355, "GRID V100D-1Q", 1024, 32, resolution="5120x2880"),
    Type(356, "GRID V100D-2Q", 2048, 16),
    Type(357, "GRID V100D-4Q", 4096, 8),
    Type(358, "GRID V100D-8Q", 8192, 4),
    Type(359, "GRID V100D-16Q", 16_384, 2),
    Type(360, "GRID V100D-32Q", 32_768, 1),
)


class Sysfs:
    def __init__(self, path):
        need(importlib.util.find_spec("mfusepy"), "needs mfusepy from PyPI")
        need(shutil.which("fusermount3"), "needs Debian's fuse3")
        need(os.access("/dev/fuse", os.R_OK | os.W_OK), "needs to open /dev/fuse")
        path.mkdir()
        self.path = path
        self.env = {"HIRSEL_SYSFS": str(path)}
        self._calling = threading.Lock()
        self._server = subprocess.Popen(
            [sys.executable, "-m", "rigs.sysfs_server", path],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"FUSE_LIBRARY_NAME": "fuse3"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def until_mounted(self):
        eventually(lambda: self._server.poll() is not None or os.path.ismount(self.path))
        need(self._server.poll() is None, "needs to mount a FUSE file system")

    def add_mdev_card(self, address, types):
        self._devices("add_card", address, "mdev", types)

    def add_sriov_card(self, address, types, functions=16):
        """Each virtual function is an mdev parent that holds one vGPU. Returns their addresses."""
        return self._devices("add_card", address, "mdev", types, functions, device=0x25B6)

    def add_vendor_card(self, address, types, functions=16, header=True):
        """Returns its virtual functions' addresses. A list with no type in it keeps its header."""
        return self._devices("add_card", address, "vendor", types, functions, header=header, device=0x26B9)

    def add_vfio_card(self, address, pci_class=CONTROLLER_3D, vendor=NVIDIA, device=0x20B0):
        self._devices("add_card", address, "vfio", pci_class=pci_class, vendor=vendor, device=device)

    def vgpus(self):
        """The id of each vGPU's type, by its key."""
        return self._devices("vgpus")

    def create(self, card_address, type_id, uuid=None):
        """Make a vGPU as an administrator would, whatever is set for writes, and return its key."""
        return self._devices("create", card_address, type_id, uuid)

    def set_busy(self, key, busy=True):
        self._devices("set_busy", key, busy)

    def reboot(self):
        self._devices("reboot")

    def fail_writes(self, errno, after=0):
        """Once `after` more writes have succeeded, all fail with no effect, until this is given `None`."""
        self._call("fail_writes", errno, after)

    def deny_writes(self, denied=True):
        self._call("deny_writes", denied)

    def stall_writes(self, when):
        """Block the next write, "before" or "after" it takes effect, until `resume` or its writer's death.

        A write whose writer is killed before it took effect never does. Meanwhile FUSE makes other
        writers of that one file wait; everything else is served.
        """
        assert when in ("before", "after")
        self._call("stall_writes", when)

    def stalled(self):
        return self._call("stalled")

    def resume(self):
        self._call("resume")

    def _devices(self, name, *args, **options):
        return self._call("devices", name, *args, **options)

    def _call(self, name, *args, **options):
        with self._calling:
            pickle.dump((name, args, options), self._server.stdin)
            self._server.stdin.flush()
            result, error = pickle.load(self._server.stdout)
        if error:
            raise error
        return result

    def close(self):
        self._server.kill()
        self._server.communicate()
        subprocess.run(["fusermount3", "-uzq", self.path], check=False)


@pytest.fixture
def sysfs(tmp_path):
    sysfs = Sysfs(tmp_path / "sys")
    try:
        sysfs.until_mounted()
        yield sysfs
    finally:
        sysfs.close()
