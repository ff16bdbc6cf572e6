"""Does harm to a testbed. Each deed gives its victim's name and how to undo it, or nothing if it has none."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import time
from pathlib import Path

import psutil
from checkpoint.folders import flip, generations
from soak.judge import TRAINERS, Restore

from hirsel.model.errors import HirselError
from rigs.pools import alive, eventually

_DAY = 86400
_JUMPS = (400 * _DAY, -400 * _DAY, 40 * _DAY, 7200, -7200)


class Faults:
    def __init__(self, bed, record):
        self._bed, self._record = bed, record
        self._cuts = itertools.count()
        self._ailing = set()
        """Disks that are full, cards that are lost, and hosts that are kept from starting."""
        self._damaged = set()
        self._backup = None
        """When the backup to go back to is old enough, and the last job that it surely has."""

    def strike(self, fault):
        dice, (verb, _, what) = random.Random(fault.seed), fault.kind.partition(" ")
        names = (
            "a" if what.startswith("controller") else "bc" if what.startswith(("agent", "host")) else "abc"
        )
        for name in dice.sample(names, len(names)):
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                if undo := getattr(self, f"_{verb}")(self._bed.machines[name], what, dice):
                    return name, undo
        return None

    def _victims(self, machine, what, dice):
        roles = ["daemon" if word in ("controller", "agent") else word for word in what.split(" and ")]
        found = [machine.processes(role) for role in roles]
        return [dice.choice(each) for each in found] if all(found) else []

    def _kill(self, machine, what, dice):
        victims = self._victims(machine, "agent" if what == "host" else what, dice)
        if not victims or (machine.name in self._ailing and what in ("controller", "agent", "host")):
            return None
        stays_down = what.startswith(("controller", "agent", "host"))
        if stays_down:
            self._ailing.add(machine.name)
            machine.may_start.clear()
        if what == "host":
            machine.host.kill_everything()
        for victim in victims:
            _send(victim, signal.SIGKILL)
        return (
            (lambda: (self._ailing.discard(machine.name), machine.may_start.set()))
            if stays_down
            else _nothing
        )

    def _reboot(self, machine, what, dice):
        """Nothing measures the time across the controller's reboot, so its clock must then be right."""
        if machine.name in self._ailing or (what == "controller" and self._bed.clocks.offset("a")):
            return None
        self._ailing.add(machine.name)
        machine.may_start.clear()
        machine.reboot()
        return lambda: (self._ailing.discard(machine.name), machine.may_start.set())

    def _shift(self, machine, what, dice):
        clocks = self._bed.clocks
        if clocks.offset(machine.name) or (machine.name == "a" and not self._answers(machine)):
            return None
        clocks.shift(machine.name, dice.choice(_JUMPS))
        return lambda: clocks.shift(machine.name, 0)

    def _answers(self, head):
        daemons = head.processes("daemon")
        return daemons and daemons[0].status() != psutil.STATUS_STOPPED and self._bed.nodes_up()

    def _restore(self, machine, what, dice):
        """The first call makes a backup. One some seconds later kills the controller, and goes back to it."""
        bed, path = self._bed, self._bed.folder / "backup.zip"
        if self._backup and time.monotonic() < self._backup[0]:
            return None
        busy = machine.name in self._ailing or bed.restoring.is_set() or bed.clocks.offset("a")
        if busy or (machine.disk / "filling").exists() or not self._answers(machine):
            return None
        try:
            with bed.api() as pool:
                jobs = pool.jobs(all=True)
        except HirselError:
            return None
        if not self._backup:  # by the command, which needs no room in a home that floods have filled
            if machine.home.hirsel("backup", path, status=None).returncode == 0:
                self._backup = time.monotonic() + dice.uniform(2, 10), max(int(job.id) for job in jobs)
            return None
        daemons, undo = machine.processes("daemon"), self._kill(machine, "controller", dice)
        eventually(lambda: not any(alive(daemon.pid) for daemon in daemons))
        bed.restoring.set()
        report = machine.home.json("restore", path)
        shutil.rmtree(machine.host.seen_here(report["kept"]))
        forgotten, self._backup = range(self._backup[1] + 1, int(report["next_job"])), None
        succeeded = {job.name for job in jobs if job.state == "succeeded"}
        bed.restores.append(Restore(self._record.length(), succeeded, forgotten))
        return undo

    def _pause(self, machine, what, dice):
        victims = self._victims(machine, what, dice)
        if not victims or any(victim.status() == psutil.STATUS_STOPPED for victim in victims):
            return None
        for victim in victims:
            _send(victim, signal.SIGSTOP)
        return lambda: [_send(victim, signal.SIGCONT) for victim in victims if not _stopped_again(victim)]

    def _cut(self, machine, what, dice):
        network, name = self._bed.network, f"cut{next(self._cuts)}"
        others = [other.host for other in self._bed.machines.values() if other is not machine]
        network.partition([machine.host], dice.sample(others, 1) if what == "link" else others, name)
        return lambda: network.heal(name)

    def _fill(self, machine, what, dice):
        if (filling := dice.choice(machine.disks) / "filling").exists():
            return None
        with contextlib.suppress(OSError), filling.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))
        return filling.unlink if filling.exists() else None

    def _lose(self, machine, what, dice):
        if (card := dice.choice(machine.cards)).fault:
            return None
        card.set(fault=dice.choice(("lost", "lost", "hang", "crash")))
        return lambda: card.set(fault=None)

    def _damage(self, machine, what, dice):
        """A running job's newest checkpoint, which it then needs. It is always left an older one."""
        for rank, folder, whole in _checkpoints(machine):
            if len(whole) < 2 or folder.name in self._damaged:
                continue
            self._damaged.add(folder.name)
            for shard in sorted(whole[-1].glob("*.safetensors")):
                dice.choice((flip, flip, flip, _halve, Path.unlink))(shard)
            _send(rank, signal.SIGKILL)
            return _nothing
        return None

    def _interrupt(self, machine, what, dice):
        """A trainer is stopped or killed once it has a checkpoint, which chance alone would seldom do."""
        for rank, _, whole in _checkpoints(machine):
            if whole and TRAINERS.intersection(rank.cmdline()):
                _send(rank, dice.choice((signal.SIGKILL, signal.SIGTERM)))
                return _nothing
        return None


def _checkpoints(machine):
    """Each rank, with its checkpoint folder and the whole checkpoints there."""
    for rank in machine.processes("rank"):
        folder = machine.host.seen_here(rank.environ().get("HIRSEL_CHECKPOINT_DIR", "/nowhere"))
        yield rank, folder, [each for each in generations(folder) if (each / "manifest.json").exists()]


def _nothing():
    pass


def _halve(path):
    os.truncate(path, path.stat().st_size // 2)


def _send(process, number):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def _stopped_again(process):
    """A keeper has frozen it meanwhile, so it is the keeper's to thaw. That signal stays pending."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        pending = int(status.partition("ShdPnd:")[2].split()[0], 16)
        return "State:\tT" in status and bool(pending >> (signal.SIGSTOP - 1) & 1)
    return False
