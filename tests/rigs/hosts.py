"""Test hosts: each has its own network, name, /etc/hosts and TMPDIR, and shares the machine's disk and pids.

    a, b = network.hosts("a", "b")
    head = new_home(prefix=a.prefix)
    head.hirsel("up", "--listen", f"{a.address}:7711")
    network.partition([a], [b])

The bridge between them is in a namespace of its own, and no host has a route beyond it. No namespace has
a name: each is held by a process, which kills all that is in it once the test, or pytest itself, has ended.
"""

import contextlib
import glob
import itertools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from rigs.needs import need, need_root
from rigs.pools import eventually

INTERFACE = "eth0"
_SUBNET = "198.18.0"  # set aside for tests by RFC 2544
_TOOLS = ("ip", "nft", "nsenter", "unshare", "mount", "hostname")
_HOLD = """
echo ready
read -r _
for p in /proc/[0-9]*; do
    [ "$p" != /proc/$$ ] && [ "$p/ns/net" -ef /proc/$$/ns/net ] && kill -9 "${p#/proc/}"
done
"""


def need_hosts():
    need_root("to make network namespaces")
    missing = [tool for tool in _TOOLS if not shutil.which(tool)]
    need(not missing, f"needs {', '.join(missing)} (iproute2, nftables and util-linux)")
    trial = subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True, text=True)
    need(trial.returncode == 0, f"needs leave to make namespaces: {trial.stderr.strip()}")


class _Namespaces:
    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "--propagation", "private", "sh", "-c", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self._scratch = set()
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")
        self._enter = ("nsenter", f"--target={self.pid}", "--net", "--uts", "--mount")

    def run(self, *words, input=""):
        """Run a program here, and return its output."""
        done = subprocess.run([*self._enter, *map(str, words)], input=input, capture_output=True, text=True)
        assert done.returncode == 0, f"{words} exited with {done.returncode}:\n{done.stderr}"
        return done.stdout

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="\n".join(commands) + "\n")

    def pids(self):
        """Every live process here."""
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != self.pid and os.readlink(f"/proc/{pid}/ns/net") == self._network:
                    found.append(pid)
        return found

    def kill_everything(self):
        """As a power cut would: all are stopped first, so that none sees another die."""

        def none_left():
            left = self.pids()
            self._scratch.update(*map(_scratch_of, left))
            for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), left):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            return not left

        eventually(none_left)

    def close(self):
        try:
            self.kill_everything()
        finally:
            self._holder.communicate()
        for top, prefix in itertools.product(("/tmp", "/dev/shm"), self._scratch):
            for folder in glob.glob(f"{top}/{prefix}*"):
                shutil.rmtree(folder, ignore_errors=True)


def _scratch_of(pid):
    """How a DVM daemon's keeper names its folders. Only that keeper's successor would clear them away."""
    with contextlib.suppress(OSError):
        variables = Path(f"/proc/{pid}/environ").read_text(errors="replace")
        return re.findall(r"\0HIRSEL_PLACEHOLDERS=/tmp/(hirsel-mpi-[0-9a-f]+-)", variables)
    return []


class Host(_Namespaces):
    def __init__(self, name, address, tmp):
        super().__init__()
        self.name, self.address, self.tmp = name, address, tmp
        # Entering a mount namespace loses the working directory.
        enter = f'exec {" ".join(self._enter)} env --chdir="$PWD" "$@"'
        self.prefix = ("sh", "-c", enter, "sh", f"TMPDIR={tmp}")
        """Goes before a command, to run it on this host under the same pid."""

    def hide(self, folder, options="defaults"):
        """From now on, this host sees an empty disk of its own in the folder's place."""
        self.run("mount", "--no-mtab", "-t", "tmpfs", "-o", options, "private", folder)

    def seen_here(self, path):
        """A way from outside to what this host has at that path."""
        return Path(f"/proc/{self.pid}/root{path}")

    def listening_ports(self):
        lines = self.run("cat", "/proc/net/tcp", "/proc/net/tcp6").splitlines()
        return {int(row[1].rpartition(":")[2], 16) for row in map(str.split, lines) if row[3] == "0A"}


class Network:
    def __init__(self, folder):
        need_hosts()
        self._folder, self._hosts = folder, []
        folder.mkdir(parents=True, exist_ok=True)
        self._names = folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n::1 localhost\n")
        self._cleanup = contextlib.ExitStack()
        self._switch = None

    def hosts(self, *names):
        return [self.host(name) for name in names]

    def host(self, name):
        if self._switch is None:
            self._switch = self._cleanup.enter_context(contextlib.closing(_Namespaces()))
            self._switch.ip("link add switch type bridge", "link set switch up")
        number = len(self._hosts) + 1
        (tmp := self._folder / name).mkdir()
        host = self._cleanup.enter_context(contextlib.closing(Host(name, f"{_SUBNET}.{number}", tmp)))
        self._hosts.append(host)
        with self._names.open("a") as names:  # in place, so that earlier hosts see it too
            names.write(f"{host.address} {name}\n")
        self._switch.ip(
            f"link add port{number} type veth peer name {INTERFACE} netns {host.pid}",
            f"link set port{number} master switch up",
        )
        host.ip(
            "link set lo up", f"address add {host.address}/24 dev {INTERFACE}", f"link set {INTERFACE} up"
        )
        host.run("hostname", name)
        host.run("mount", "--no-mtab", "--bind", self._names, "/etc/hosts")
        eventually(lambda: "state UP" in host.run("ip", "link", "show", INTERFACE))
        return host

    def partition(self, side, other_side=None, name="partition"):
        """Drop every packet between two groups of hosts, or between one group and all the rest."""
        other_side = other_side or [host for host in self._hosts if host not in side]
        for hosts, strangers in ((side, other_side), (other_side, side)):
            # On arrival, because a sender is told when its own rules drop a packet.
            rules = (
                f"add table ip {name}\n"
                f"add chain ip {name} input {{ type filter hook input priority 0; }}\n"
                f"add rule ip {name} input ip saddr {{ {', '.join(h.address for h in strangers)} }} drop\n"
            )
            for host in hosts:
                host.run("nft", "-f", "-", input=rules)

    def heal(self, name="partition"):
        for host in self._hosts:
            host.run("nft", "-f", "-", input=f"add table ip {name}\ndelete table ip {name}\n")

    def close(self):
        self._cleanup.close()
