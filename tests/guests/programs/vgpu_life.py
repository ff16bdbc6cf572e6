"""The life of vGPUs on the kernel's sample drivers, through the `hirsel` command. It runs in the guest.

python vgpu_life.py before_reboot|after_reboot SHARED
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

HIRSEL = Path(sys.executable).with_name("hirsel")
HOME, ROOT, DEVICES = Path("/var/lib/hirsel"), Path("/run/sysfs"), Path("/sys/bus/mdev/devices")
PARENTS = {"0000:41:00.0": "mtty", "0000:42:00.0": "mdpy"}
"""Hirsel takes only parents with a PCI address, and the samples have none."""
UUID, THEIRS = "4b20d080-1b54-4048-85b3-a6a62d165c01", "5c31e191-2c65-4159-96c4-b7b73e276d12"
_CONFIG = """[node]
name = "kvm"
libvirt = "none"
monitors = ["mdev"]
probe_deadline = "5m"
probe_every = "10s"
"""


def hirsel(*words, status=0):
    done = subprocess.run([HIRSEL, *words], capture_output=True, text=True)
    print(f"$ hirsel {' '.join(words)}\n{done.stdout}{done.stderr}", flush=True)
    if done.returncode != status:
        subprocess.run(["tail", "-n", "30", *HOME.glob("hosts/*/hirsel.log"), "/dev/null"])
        subprocess.run("dmesg | tail", shell=True)
        raise SystemExit(f"it exited with {done.returncode}")
    return done.stdout + done.stderr * bool(status)


def made():
    return {each.name: (each / "mdev_type").resolve().name for each in DEVICES.iterdir()}


def until(check):
    deadline = time.monotonic() + 300
    while not check():
        assert time.monotonic() < deadline, made()
        time.sleep(0.05)


def counts():
    return {each["name"]: (each["used"], each["max"]) for each in json.loads(hirsel("offerings", "--json"))}


def pools_processes():
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get("HIRSEL_HOME") == str(HOME)]


def crash(processes):
    for each in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each.pid, signal.SIGKILL)
    until(lambda: not any(map(is_alive, processes)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_as_a_guest_does(uuid):
    """Return VFIO's container, group and device, opened with the ioctls in linux/vfio.h."""
    number = (DEVICES / uuid / "iommu_group").resolve().name
    container, group = (os.open(f"/dev/vfio/{name}", os.O_RDWR) for name in ("vfio", number))
    fcntl.ioctl(group, 0x3B68, container.to_bytes(4, sys.byteorder))  # VFIO_GROUP_SET_CONTAINER
    fcntl.ioctl(container, 0x3B66, 3)  # VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU
    return fcntl.ioctl(group, 0x3B6A, bytearray(uuid.encode() + b"\0")), group, container


def before_reboot(shared):
    Path("/sys/class/mdev_bus/mdpy/mdev_supported_types/mdpy-vga/create").write_text(THEIRS)
    hirsel("up")
    assert counts().items() >= {"mtty-1": (0, 24), "mtty-2": (0, 12), "mdpy-vga": (1, 4)}.items()

    assert UUID in hirsel("lease", "--offering", "mdpy-vga", "--holder", "vm", "--uuid", UUID)
    assert made() == {UUID: "mdpy-vga", THEIRS: "mdpy-vga"}
    assert "2 / 4" in hirsel("offerings", "mdpy-vga")
    hirsel("lease", "--offering", "mdpy-vga", "--count", "2")
    assert "mdpy-vga is full: 4 / 4" in hirsel("lease", "--offering", "mdpy-vga", status=2)
    hirsel("release", "L2")
    assert made().keys() == {UUID, THEIRS}

    pool = pools_processes()
    with subprocess.Popen([HIRSEL, "lease", "--offering", "Dual port serial", "--count", "10"]) as leasing:
        until(lambda: len(os.listdir(DEVICES)) > 2 or leasing.poll() is not None)
        crash(pool)
        leasing.kill()
    print("at the crash:", made(), flush=True)
    assert 2 < len(made()) < 12
    hirsel("up")
    until(lambda: [each["state"] for each in json.loads(hirsel("leases", "--json"))] == ["held"] * 2)
    assert len(made()) == 12 and counts().items() >= {"mtty-1": (0, 4), "mtty-2": (10, 12)}.items()

    (shared / "made.json").write_text(json.dumps(made()))
    crash(pools_processes())
    subprocess.run(["tar", "-cf", shared / "home.tar", "-C", HOME.parent, HOME.name], check=True)


def after_reboot(shared):
    subprocess.run(["tar", "-xf", shared / "home.tar", "-C", HOME.parent], check=True)
    leased = json.loads((shared / "made.json").read_text())
    del leased[THEIRS]
    assert made() == {}

    hirsel("vm", "restore")

    assert made() == leased
    hirsel("up")
    hirsel("release", "L3")
    assert made() == {UUID: "mdpy-vga"}

    descriptors = open_as_a_guest_does(UUID)
    with subprocess.Popen([HIRSEL, "release", "L1"]) as releasing:
        until(lambda: not (DEVICES / UUID / "remove").exists())
        assert "releasing" in hirsel("leases") and releasing.poll() is None
        for each in descriptors:
            os.close(each)
    assert releasing.returncode == 0
    until(lambda: json.loads(hirsel("leases", "--json")) == [])
    assert made() == {}
    assert counts().items() >= {"mtty-2": (0, 12), "mdpy-vga": (0, 4)}.items()
    hirsel("down")


if __name__ == "__main__":
    (ROOT / "class/mdev_bus").mkdir(parents=True)
    (ROOT / "bus").symlink_to("/sys/bus")
    for address, driver in PARENTS.items():
        (ROOT / "class/mdev_bus" / address).symlink_to(f"/sys/class/mdev_bus/{driver}")
    (config := Path.home() / ".config/hirsel/config.toml").parent.mkdir(parents=True)
    config.write_text(_CONFIG)
    os.environ.update(HIRSEL_HOME=str(HOME), HIRSEL_SYSFS=str(ROOT))
    {"before_reboot": before_reboot, "after_reboot": after_reboot}[sys.argv[1]](Path(sys.argv[2]))
