"""Does harm to a testbed. Each deed gives its victim's name and how to undo it, or nothing if it has none."""

import contextlib
import itertools
import os
import random
import signal
from pathlib import Path

import psutil
from checkpoint.folders import flip, generations


class Faults:
    def __init__(self, bed):
        self._bed = bed
        self._cuts = itertools.count()
        self._ailing = set()
        """Disks that are full, cards that are lost, and hosts that are kept from starting."""
        self._damaged = set()

    def strike(self, fault):
        dice, (verb, _, what) = random.Random(fault.seed), fault.kind.partition(" ")
        names = "a" if what == "controller" else "bc" if what.startswith(("agent", "host")) else "abc"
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
        if (filling := machine.disk / "filling").exists():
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
        for rank in machine.processes("rank"):
            folder = machine.host.seen_here(rank.environ().get("HIRSEL_CHECKPOINT_DIR", "/nowhere"))
            whole = [each for each in generations(folder) if (each / "manifest.json").exists()]
            if len(whole) < 2 or folder.name in self._damaged:
                continue
            self._damaged.add(folder.name)
            for shard in sorted(whole[-1].glob("*.safetensors")):
                dice.choice((flip, flip, flip, _halve, Path.unlink))(shard)
            _send(rank, signal.SIGKILL)
            return _nothing
        return None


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
