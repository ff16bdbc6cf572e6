"""Three test hosts, each with a small disk, stand-in cards, and a daemon that is restarted when it ends."""

import contextlib
import os
import shutil
import subprocess
import threading
import uuid
from pathlib import Path

import psutil
from soak.clocks import Clocks

from hirsel.client.pool import InnerPool
from hirsel.model.errors import HirselError
from hirsel.trust.invitation import parse_token, token_word
from rigs.hosts import Network
from rigs.nvml import FakeNvml
from rigs.pools import Home, end_tagged, eventually
from rigs.sysfs import V100, Sysfs
from rigs.team import add_users, becoming

HOSTS = "abc"
USERS = ("alice", "bob", "carol")
REQUEUE_AFTER = 4
_USERS_FOLDER = "/var/lib/hirsel-users"
_VGPU_BUSES = {"b": "mdev", "c": "vendor"}
_CONFIG = """
[node]
cpus = 12
probe_every = "1s"
probe_deadline = "3s"
libvirt = "none"
max_log = "2MB"
"""
_POOL_CONFIG = f"""
[pool]
listen = "0.0.0.0:7711"
requeue_after = "{REQUEUE_AFTER}s"
dvm_patience = "5s"
allow_reservations = true
allow_mpi = true
"""


class Machine:
    def __init__(self, folder, host, sysfs, tag, env, shared):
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
        host.hide(self.home.path, "size=256m,mode=700")
        self.disk = host.seen_here(self.home.path)
        self.disks, self.boots, self.uids = [self.disk], 0, {}
        if shared:  # a user has another id on each host
            self.uids = {user: 61001 + (HOSTS.index(self.name) + at) % 3 for at, user in enumerate(USERS)}
            add_users(host, self.uids, folder)
            host.run("mkdir", _USERS_FOLDER)
            host.hide(_USERS_FOLDER, "size=256m,mode=755")
            self.disks.append(host.seen_here(_USERS_FOLDER))
        self._options = ["--shared"] if shared and self.name == "a" else []
        self.may_start = threading.Event()
        self.may_start.set()
        self._log, self._retired = folder / "service.log", threading.Event()
        self._service = threading.Thread(target=self._serve, daemon=True)

    def start(self):
        self._service.start()

    def _serve(self):
        with self._log.open("a") as log:
            while self.may_start.wait() and not self._retired.is_set():
                self.home.start(
                    "up", "--foreground", *self._options, stdout=log, stderr=subprocess.STDOUT
                ).wait()
                self._retired.wait(0.5)

    def retire(self):
        """The daemon is not started again."""
        self._retired.set()
        self.may_start.set()

    def reboot(self):
        """Its processes, MIG instances and vGPUs go, and it gets a new boot id. Its uptime runs on."""
        self.host.kill_everything()
        self.boots += 1
        self.cards[1].reboot()
        if self.sysfs:
            self.sysfs.reboot()
        if self.uids:  # only then has it a /run of its own
            self.host.hide("/run", "mode=755")
        (boot_id := self.home.folder / f"boot-{self.boots}").write_text(f"{uuid.uuid4()}\n")
        self.host.run("mount", "--no-mtab", "--bind", boot_id, "/proc/sys/kernel/random/boot_id")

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

    def __init__(self, folder, env, shared):
        super().__init__()
        self.folder, self.env, self.shared, self.machines = folder, env, shared, {}
        self.programs = folder / "programs"
        self.users = {}
        """Each user's command line on `a`. A private pool has only root."""
        self._tokens = {}
        self.closed, self.restoring = threading.Event(), threading.Event()
        self.restores = []

    def set_up(self):
        trees, tag = {}, os.urandom(8).hex()
        self.folder.chmod(0o755)
        shutil.copytree(Path(__file__).with_name("programs"), self.programs)  # where every user can read them
        self.clocks = Clocks(self.folder / "clocks", HOSTS)
        for name in _VGPU_BUSES:  # first, as a host sees only what was mounted before it was made
            trees[name] = self.enter_context(contextlib.closing(Sysfs(self.folder / f"sys-{name}")))
            trees[name].until_mounted()
        self.network = self.enter_context(contextlib.closing(Network(self.folder / "network")))
        self.callback(end_tagged, tag)
        for name in HOSTS:
            host, env = self.network.host(name), self.env | self.clocks.env(name)
            machine = Machine(self.folder / name, host, trees.get(name), tag, env, self.shared)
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
        for user in head.uids or ["root"]:
            self._add_user(user, head, tag)

    def _add_user(self, user, head, tag):
        """Their commands name the pool's socket, and so never start a pool."""
        folder, uid = self.folder / "users" / user, head.uids.get(user)
        socket = "/run/hirsel/api.sock" if uid else head.home.path / "hosts/a/run/api.sock"
        env = self.env | {"HIRSEL_HOME": None, "HIRSEL_POOL": str(socket), "HOME": str(folder)}
        env |= {"XDG_CACHE_HOME": None, "CUDA_VISIBLE_DEVICES": None}
        self.users[user] = Home(
            folder, tag, prefix=head.host.prefix + (becoming(uid) if uid else ()), env=env
        )
        folder.chmod(0o777)  # their jobs work here, under another id on each host
        if uid:
            os.chown(folder, uid, uid)
            token = self.users[user].hirsel("token", "create").stdout.strip()
            self._tokens[user] = token_word(parse_token(token))

    def api(self, user="root"):
        pool = InnerPool(self.machines["a"].disk / "hosts/a/run/api.sock")
        pool.location.token = self._tokens.get(user)
        return pool

    def nodes_up(self):
        with contextlib.suppress(HirselError), self.api() as pool:
            nodes = pool.request("GET", "/v1/status", timeout=3)["nodes"]
            return sum(node["state"] not in ("lost", "stopped") for node in nodes)
        return 0
