"""Three test hosts, each with a small disk, stand-in cards, and a daemon that is restarted when it ends."""

import contextlib
import os
import subprocess
import threading

import psutil

import hirsel
from hirsel.model.errors import HirselError
from rigs.hosts import Network
from rigs.nvml import FakeNvml
from rigs.pools import Home, end_tagged, eventually
from rigs.sysfs import V100, Sysfs

HOSTS = "abc"
REQUEUE_AFTER = 4
_VGPU_BUSES = {"b": "mdev", "c": "vendor"}
_CONFIG = """
[node]
cpus = 12
probe_every = "1s"
probe_deadline = "3s"
libvirt = "none"
"""
_POOL_CONFIG = f"""
[pool]
listen = "0.0.0.0:7711"
requeue_after = "{REQUEUE_AFTER}s"
dvm_patience = "5s"
"""


class Machine:
    def __init__(self, folder, host, sysfs, tag, env):
        self.name, self.host, self.sysfs = host.name, host, sysfs
        self.nvml = FakeNvml(folder)
        self.cards = [self.nvml.add_card(), self.nvml.add_card().enable_mig("a100-40gb")]
        if sysfs:
            types = [{"id": t.id, "name": t.name, "mib": t.mib, "most": t.most, "heads": 4} for t in V100]
            self.cards.append(self.nvml.add_card(pci="00000000:3B:00.0", vgpu_types=types))
            options = {"functions": 4} if _VGPU_BUSES[self.name] == "vendor" else {}
            getattr(sysfs, f"add_{_VGPU_BUSES[self.name]}_card")("0000:3b:00.0", V100[3:], **options)
        env = env | self.nvml.env | (sysfs.env if sysfs else {}) | {"CUDA_VISIBLE_DEVICES": None}
        self.home = Home(folder, tag, prefix=host.prefix, env=env)
        self.home.configure(_CONFIG + _POOL_CONFIG * (self.name == "a"))
        self.home.path.mkdir()
        host.hide(self.home.path, "size=96m,mode=700")
        self.disk = host.seen_here(self.home.path)
        self.may_start = threading.Event()
        self.may_start.set()
        self._log, self._retired = folder / "service.log", threading.Event()
        self._service = threading.Thread(target=self._serve, daemon=True)

    def start(self):
        self._service.start()

    def _serve(self):
        with self._log.open("a") as log:
            while self.may_start.wait() and not self._retired.is_set():
                self.home.start("up", "--foreground", stdout=log, stderr=subprocess.STDOUT).wait()
                self._retired.wait(0.5)

    def retire(self):
        """The daemon is not started again."""
        self._retired.set()
        self.may_start.set()

    def processes(self, role=None):
        """Oldest first. See `_role_of`."""
        found = []
        for pid in self.host.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if role in (None, _role_of(process)):
                    found.append((process.create_time(), pid, process))
        return [process for _, _, process in sorted(found)]

    def devices(self):
        """The MIG instances and vGPUs that exist."""
        return {cut.uuid for cut in self.cards[1].layout()} | set(self.sysfs.vgpus() if self.sysfs else ())

    def log(self):
        paths = [self._log, self.disk / "hosts" / self.name / "hirsel.log"]
        return "".join(path.read_text(errors="replace") for path in paths if path.exists())


def _role_of(process):
    words = process.cmdline()
    modules = {"hirsel.daemon": "daemon", "hirsel.node.keeper": "keeper", "hirsel.node.probe.child": "probe"}
    if role := next((modules[word] for word in words if word in modules), None):
        return role
    if process.name() in ("prte", "prted"):
        return "dvm"
    return "rank" if any(word.endswith("programs/job.py") for word in words[:3]) else "other"


class Testbed(contextlib.ExitStack):
    """`a` holds the controller. `env` goes to every daemon and job."""

    def __init__(self, folder, env):
        super().__init__()
        self.folder, self.env, self.machines = folder, env, {}
        self.closed = threading.Event()

    def set_up(self):
        trees, tag = {}, os.urandom(8).hex()
        for name in _VGPU_BUSES:  # first, as a host sees only what was mounted before it was made
            trees[name] = self.enter_context(contextlib.closing(Sysfs(self.folder / f"sys-{name}")))
            trees[name].until_mounted()
        self.network = self.enter_context(contextlib.closing(Network(self.folder / "network")))
        self.callback(end_tagged, tag)
        for name in HOSTS:
            machine = Machine(self.folder / name, self.network.host(name), trees.get(name), tag, self.env)
            self.machines[name] = machine
            self.callback(machine.retire)
        self.callback(self.closed.set)
        head, *members = self.machines.values()
        head.start()
        eventually(lambda: self.nodes_up() == 1)
        invitation = head.home.hirsel("invite").stdout.strip()
        for member in members:
            member.home.hirsel("join", invitation)
            member.home.hirsel("down")
            member.start()
        eventually(lambda: self.nodes_up() == len(HOSTS))

    def api(self):
        return hirsel.Pool(self.machines["a"].disk / "hosts/a/run/api.sock")

    def nodes_up(self):
        with contextlib.suppress(HirselError), self.api() as pool:
            return sum(node["state"] not in ("lost", "stopped") for node in pool.status()["nodes"])
        return 0
