"""A real Slurm on test hosts: a login node that also runs slurmctld, and unlike compute nodes."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from rigs.needs import need
from rigs.pools import TAG, eventually

NODES = {
    "small": "CPUs=2 RealMemory=2000",
    "large": "CPUs=4 RealMemory=4000 Gres=gpu:2",
    "spare": "CPUs=2 RealMemory=1000 Gres=gpu:t4:2,nic:1",
}
_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n.spool
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,bf_interval=1,sched_min_interval=0,sched_interval=1
DefMemPerCPU=250
GresTypes=gpu,nic
KillWait=10
MaxJobCount=20000
MessageTimeout=60
ReturnToService=2
MailProg=/bin/true
{nodes}
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE
"""
_GRES = """
NodeName=large Name=gpu File={folder}/gpu[0-1]
NodeName=spare Name=gpu Type=t4 File={folder}/gpu[0-1]
NodeName=spare Name=nic Count=1 Flags=CountOnly
"""


class Slurm:
    def __init__(self, network, tag):
        tools = ("slurmctld", "slurmd", "sbatch", "munged")
        path = f"{os.environ['PATH']}:/usr/sbin"
        need(
            all(shutil.which(t, path=path) for t in tools),
            "needs Debian's slurmctld, slurmd and slurm-client",
        )
        self.login, *hosts = network.hosts("login", *NODES)
        self.hosts = {host.name: host for host in hosts}
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, for its sockets
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        nodes = "\n".join(f"NodeName={name} {facts}" for name, facts in NODES.items())
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, nodes=nodes))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(_GRES.format(folder=folder))
        for number in range(2):
            os.mknod(folder / f"gpu{number}", 0o20600, os.makedev(1, 3 + 2 * number))
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        self._daemons = []
        self._env = os.environ | self.env | {TAG: tag, "PATH": path}
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        self._start(self.login, "munged", "-F", "--force", *(f"--{k}={folder}/{v}" for k, v in files.items()))
        eventually((folder / "munge").exists)
        self._start(self.login, "slurmctld", "-D")
        eventually(lambda: 6817 in self.login.listening_ports())
        for host in hosts:
            self._start(host, "slurmd", "-D")
        eventually(lambda: self.run("sinfo", "-hN", "-o%T").split() == ["idle"] * len(hosts))

    def _start(self, host, *words):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._daemons.append(subprocess.Popen([*host.prefix, *words], env=self._env, cwd="/", **quiet))

    def run(self, *words):
        done = subprocess.run([*self.login.prefix, *words], env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def state(self, job):
        rows = self.run("squeue", "-h", "--states=all", "-j", job, "-o%A %T").splitlines()
        return dict(map(str.split, rows))[job]

    def until_over(self, job, timeout=120):
        live = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        return eventually(lambda: (state := self.state(job)) not in live and state, timeout)

    def leftovers(self):
        """What runs on the compute nodes, apart from Slurm's own daemons."""
        names = []
        for pid in (pid for host in self.hosts.values() for pid in host.pids()):
            with contextlib.suppress(OSError):
                names.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
        return [name for name in names if not name.startswith("slurmd ")]

    def close(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.folder)


@pytest.fixture
def slurm(network, tag):
    slurm = Slurm(network, tag)
    yield slurm
    slurm.close()
