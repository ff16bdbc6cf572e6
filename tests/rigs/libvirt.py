"""A real libvirtd with only its QEMU driver, private to one test.

    libvirt.define("guest")    # start processes with `libvirt.env` among their variables
    libvirt.start("guest")

It runs in session mode, and never as root, so it can change nothing outside its own folder.
"""

import contextlib
import glob
import os
import pwd
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import psutil
import pytest

from rigs.needs import need
from rigs.pools import PATIENCE, TAG, alive, eventually

_DRIVERS = ("/usr/lib/*/libvirt/connection-driver", "/usr/lib*/libvirt/connection-driver")
_QEMU_CONFIG = """
stdio_handler = "file"
security_driver = "none"
"""
_GUEST = """
<domain type="qemu">
  <name>{name}</name>
  <uuid>{uuid}</uuid>
  <memory unit="MiB">16</memory>
  <os><type arch="x86_64" machine="pc">hvm</type></os>
  <devices>
    <controller type="usb" model="none"/>
    <memballoon model="none"/>
    {devices}
  </devices>
</domain>
"""


class Libvirt:
    def __init__(self, tag):
        path = f"{os.environ['PATH']}:/usr/sbin"
        tools = ("libvirtd", "virsh", "qemu-system-x86_64", "virt-xml-validate", "xmllint")
        drivers = [found for place in _DRIVERS for found in glob.glob(f"{place}/libvirt_driver_qemu.so")]
        need(
            drivers and all(shutil.which(tool, path=path) for tool in tools),
            "needs Debian's libvirt-daemon, libvirt-daemon-driver-qemu, libvirt-clients, qemu-system-x86 "
            "and libxml2-utils",
        )
        self.folder = folder = Path(tempfile.mkdtemp(prefix="virt-", dir="/tmp"))  # short, for its sockets
        self.uri = f"qemu+unix:///session?socket={folder}/libvirt/libvirt-sock"
        self.env = {"LIBVIRT_DEFAULT_URI": self.uri}
        (folder / "drivers").mkdir()
        (folder / "drivers/libvirt_driver_qemu.so").symlink_to(drivers[0])
        (folder / "config/libvirt").mkdir(parents=True)
        (folder / "config/libvirt/qemu.conf").write_text(_QEMU_CONFIG)
        self._daemon = None
        self._daemon_env = {
            TAG: tag,
            "PATH": path,
            "HOME": str(folder),
            "XDG_RUNTIME_DIR": str(folder),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "LIBVIRT_DRIVER_DIR": str(folder / "drivers"),
            "DBUS_SESSION_BUS_ADDRESS": "disabled:",
            "DBUS_SYSTEM_BUS_ADDRESS": "disabled:",
        }
        self._user = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for each in (folder, *folder.rglob("*")):
                os.lchown(each, nobody.pw_uid, nobody.pw_gid)

    def resume(self):
        """Start the daemon, which finds its guests as they were."""
        assert self._daemon is None
        log = self.folder / "daemon.log"
        with log.open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._daemon = subprocess.Popen(
                ["libvirtd"], env=self._daemon_env, cwd=self.folder, **streams, **self._user
            )

        def answers():
            assert self._daemon.poll() is None, log.read_text()
            return self._virsh("list").returncode == 0

        eventually(answers)

    def stop(self):
        """End the daemon. Its guests run on."""
        self._daemon.terminate()
        self._daemon.wait(PATIENCE)
        self._daemon = None

    def virsh(self, *words):
        """What it prints. Fails the test unless it exits with 0."""
        done = self._virsh(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _virsh(self, *words):
        command = ["virsh", "--quiet", "--connect", self.uri, *words]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def define(self, name, devices_xml=""):
        """A tiny emulated guest with no disk. Returns its UUID."""
        key = str(uuid.uuid4())
        self._define(_GUEST.format(name=escape(name), uuid=key, devices=devices_xml))
        return key

    def clone(self, name, new_name):
        """A copy of the definition, host devices included. Returns its UUID."""
        guest, key = ElementTree.fromstring(self.xml(name)), str(uuid.uuid4())
        guest.find("name").text, guest.find("uuid").text = new_name, key
        self._define(ElementTree.tostring(guest, encoding="unicode"))
        return key

    def _define(self, xml):
        with self._file(xml) as path:
            self.virsh("define", path)

    def undefine(self, name):
        self.virsh("undefine", "--domain", name)

    def start(self, name):
        self.virsh("start", "--domain", name)

    def destroy(self, name):
        self.virsh("destroy", "--domain", name)

    def xml(self, name, live=False):
        return self.virsh("dumpxml", "--domain", name, *([] if live else ["--inactive"]))

    def hostdevs(self, name):
        """The mdev UUIDs and PCI addresses in the persistent definition."""
        sources = ElementTree.fromstring(self.xml(name)).iterfind("devices/hostdev/source/address")
        return [source.get("uuid") or _pci_address(source) for source in sources]

    def validate(self, xml):
        """Fails the test unless this is a whole domain that fits libvirt's schema."""
        with self._file(xml) as path:
            done = subprocess.run(["virt-xml-validate", path, "domain"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    @contextlib.contextmanager
    def _file(self, text):
        with tempfile.NamedTemporaryFile(suffix=".xml", dir=self.folder, buffering=0) as file:
            file.write(text.encode())
            yield file.name

    def processes(self):
        """Each QEMU that the daemon started, known by its folder: it has neither its parent nor the tag."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                named = any(f"{self.folder}/" in word for word in process.cmdline())
                if named and process.name().startswith("qemu") and alive(process.pid):
                    found.append(process)
        return found

    def close(self):
        if self._daemon:
            self._daemon.kill()
            self._daemon.wait()
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            eventually(lambda: not any(alive(process.pid) for process in left))
        shutil.rmtree(self.folder)


def _pci_address(source):
    parts = (int(source.get(key), 16) for key in ("domain", "bus", "slot", "function"))
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)


@pytest.fixture
def libvirt(tag):
    libvirt = Libvirt(tag)
    try:
        libvirt.resume()
        yield libvirt
    finally:
        libvirt.close()
