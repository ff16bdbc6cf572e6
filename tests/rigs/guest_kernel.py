"""Debian's kernel in a QEMU guest, for what needs a kernel of its own, such as pure cgroup v2.

    with Guest(tmp_path, modules=["mdev"]) as guest:
        guest.run("cat", "/sys/fs/cgroup/cgroup.controllers").stdout
        guest.run(PYTHON, program, guest.shared)

Commands run as root, one at a time. The guest sees this machine's files, read-only, so this Python and this
tree run there. It caches them, so whatever changes after the boot belongs in `guest.shared`, which both
sides can write. Its /tmp, /run and /var/lib are its own, and it has no network but loopback.

The CPU is emulated and slow, so boot once for many checks. `python3 tests/rigs/guest_kernel.py` fetches the
kernel, which it unpacks and does not install.
"""

import lzma
import os
import re
import select
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNEL = Path(os.environ.get("HIRSEL_TEST_KERNEL", "/opt/hirsel-guest-kernel"))
QEMU = "qemu-system-x86_64"
MISSING = f"needs {QEMU}, and the kernel that `python3 tests/rigs/guest_kernel.py` fetches"
SHARED = "/run/shared"
"""This is where the guest finds `Guest.shared`."""
_PATIENCE = 600
_BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p")
_INIT = """#!/busybox sh
set -e
/busybox mkdir /bin /host /proc
/busybox mount -t proc proc /proc
/busybox --install -s /bin
for module in /*.ko; do insmod $module; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
cd /host
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
ln -s /proc/self/fd dev/fd
mount -t devpts devpts dev/pts
for folder in tmp dev/shm; do mount -t tmpfs tmpfs $folder; done
for folder in run var/lib; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mkdir run/shared
mount -t 9p -o $options shared run/shared
ip link set lo up
hostname guest
stty -echo
set +e
echo "guest: 0"
while read -r call; do
    chroot /host /bin/sh /run/shared/$call.sh <dev/null >run/shared/$call.out 2>run/shared/$call.err
    echo "guest: $?"
done
"""
_OPEN_UP = """
stash=$(mktemp -d)
mount --bind "$0" $stash
mount -t tmpfs -o mode=755 tmpfs "$0"
for place; do mkdir -p "$0/$place"; mount --bind "$stash/$place" "$0/$place"; done
"""


def is_available():
    return bool(shutil.which(QEMU)) and (KERNEL / "busybox").exists()


def version():
    """The kernel's release, as `uname -r` gives it in the guest."""
    return next(KERNEL.glob("boot/vmlinuz-*")).name.removeprefix("vmlinuz-")


def fetch():
    """Unpack the newest of Debian's kernels, and a static busybox, unless they are there."""
    if (KERNEL / "busybox").exists():
        return
    pattern = r"^linux-image-[0-9][0-9.]*(\+deb[0-9]+)?(-[0-9]+)?-amd64-unsigned$"
    listed = subprocess.check_output(["apt-cache", "search", "--names-only", pattern], text=True)
    if not (images := [line.split()[0] for line in listed.splitlines()]):
        raise SystemExit("apt knows of no kernel; run `apt-get update`")
    image = max(images, key=lambda name: [int(number) for number in re.findall("[0-9]+", name)])
    shutil.rmtree(KERNEL, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)  # apt downloads as a user of its own
        subprocess.run(["apt-get", "download", "-qq", image, "busybox-static"], cwd=folder, check=True)
        subprocess.run(["dpkg", "-x", *Path(folder).glob("linux-image*.deb"), KERNEL], check=True)
        subprocess.run(["dpkg", "-x", *Path(folder).glob("busybox*.deb"), f"{folder}/box"], check=True)
        shutil.copy(next(Path(folder).glob("box/**/bin/busybox")), KERNEL / "busybox")


def _with_dependencies(modules):
    """The code of each module, by name, after those that it depends on. A built-in one is left out."""
    files = {_module_name(path): path for path in KERNEL.glob("**/kernel/**/*.ko*")}
    built_in = set(map(_module_name, next(KERNEL.glob("**/modules.builtin")).read_text().split()))
    found = {}

    def add(module):
        if (name := _module_name(module)) in found or name in built_in:
            return
        path = module if isinstance(module, Path) else files[name]
        code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        for needed in filter(None, re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(",")):
            add(needed)
        found[name] = code

    for module in modules:
        add(module)
    return found


def _module_name(path):
    return Path(path).name.partition(".")[0].replace("-", "_")


def _cpio(files):
    """An archive of executable files, in the `newc` format that the kernel unpacks."""
    archive = bytearray()
    for number, (name, data) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        fields = (number, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (b"070701" + b"%08x" * 13 % fields + name.encode() + b"\0", data):
            archive += part + bytes(-len(part) % 4)
    return archive


class Guest:
    """A booted guest. Each of `modules` is the name of one of Debian's, or the `Path` of a built one."""

    def __init__(self, folder, modules=(), memory_mib=512):
        self.shared = folder / "shared"
        self.shared.mkdir(parents=True)
        self.console = ""
        self._calls = 0
        code = _with_dependencies([*_BOOT_MODULES, *modules])
        files = {f"{at:02}-{name}.ko": code[name] for at, name in enumerate(code)}
        files |= {"init": _INIT.encode(), "busybox": (KERNEL / "busybox").read_bytes()}
        (folder / "initrd").write_bytes(_cpio(files))
        export = "local,security_model=none,multidevs=remap"
        command = [
            *(QEMU, "-accel", "tcg", "-m", str(memory_mib), "-nodefaults", "-no-reboot"),
            *("-cpu", "Nehalem"),  # NumPy's wheels need SSE4.2, which QEMU's default lacks
            *("-display", "none", "-nic", "none", "-serial", "stdio"),
            *("-kernel", KERNEL / f"boot/vmlinuz-{version()}", "-initrd", folder / "initrd"),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"),
            *("-virtfs", f"{export},mount_tag=host,readonly=on,path=/"),
            *("-virtfs", f"{export},mount_tag=shared,path={str(self.shared).replace(',', ',,')}"),
        ]
        self._qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        try:
            self._next_status(_PATIENCE)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._qemu.kill()
        self._qemu.communicate()

    def run(self, *words, status=0, env=None, timeout=_PATIENCE):
        """Run a command to its end. `status=None` accepts any. Paths in `shared` become the guest's."""
        self._calls += 1
        call = self.shared / f"call-{self._calls}"
        variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"} | (env or {})
        line = ["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, words)]
        line = [word.replace(str(self.shared), SHARED) for word in line]
        call.with_suffix(".sh").write_text(f"cd /tmp && exec {shlex.join(line)}\n")
        self._qemu.stdin.write(f"{call.name}\n".encode())
        code = self._next_status(timeout)
        out, err = (call.with_suffix(suffix).read_text(errors="replace") for suffix in (".out", ".err"))
        assert status in (None, code), f"{words} exited with {code}:\n{out}{err}\n{self.console[-3000:]}"
        return subprocess.CompletedProcess(words, code, out, err)

    def let_users_run_python(self):
        """Open the way to this Python and this tree, even if they lie in a folder that is root's alone."""
        places = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])}
        shut = {place: [up for up in place.parents if not up.stat().st_mode & 0o001] for place in places}
        for top in {ups[-1] for ups in shut.values() if ups}:
            inside = sorted(place.relative_to(top) for place in places if top in place.parents)
            self.run("sh", "-ec", _OPEN_UP, top, *inside)

    def _next_status(self, timeout):
        deadline, start = time.monotonic() + timeout, len(self.console)
        while not (found := re.search(r"guest: ([0-9]+)\s", self.console[start:])):
            ready = select.select([self._qemu.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready, f"the guest did not answer in {timeout} s:\n{self.console[-3000:]}"
            data = self._qemu.stdout.read(2**16)
            assert data, f"the guest has stopped:\n{self.console[-3000:]}"
            self.console += data.decode(errors="replace")
        return int(found[1])


if __name__ == "__main__":
    fetch()
