"""`python -m soak.sabotage [CHECK...]`, as root in tests/: shows that each check of the soak can fail.

Each runs a short soak on a copy of the source that has one defect. `CHECK+CHECK` plants several in one.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from soak.judge import judge
from soak.plan import plan
from soak.runner import Soak
from soak.workload import BASIC_WORK

import hirsel


class Defect(NamedTuple):
    what: str
    file: str
    edits: dict
    faults: tuple = ("kill rank",)
    work: tuple = BASIC_WORK
    shared: bool = False
    count: int = 4
    lasts: float = 0
    """Each fault lasts at least this long."""
    patience: int = 40


DEFECTS = {
    "lost": Defect(
        "a job whose keeper died counts as succeeded",
        "scheduling/lifecycle/exit_status.py",
        {'Outcome("fault", exit.halt.reason,': 'Outcome("succeeded", exit.halt.reason,'},
        ("kill keeper",),
    ),
    "overlap": Defect(
        "a keeper that is cut off freezes nothing",
        "node/keeper/keeper.py",
        {"self.supervisor.freeze()": "pass"},
        ("cut network",),
    ),
    "slice": Defect(
        "the ledger overlooks what jobs hold of a card",
        "scheduling/resources/ledger.py",
        {"self._granted_bytes[lease.card_uuid] += sign * lease.memory_bytes": "pass"},
    ),
    "result": Defect(
        "a checkpoint's blocks are not checked",
        "checkpoint/loading/fetch.py",
        {"checksum(block.into) == block.checksum": "True"},
        ("damage checkpoint",),
    ),
    "weights": Defect(
        "a trainer's random generators are not restored",
        "checkpoint/trainers/run.py",
        {"        _set_generators(self._generators)\n": ""},
        ("interrupt trainer",),
        ("lightning",),
        count=1,
        patience=150,
    ),
    "user": Defect(
        "an agent gives every user's jobs to its own keeper",
        "node/keeper_router.py",
        {"self._keeper_of(message.start.command.user if message.start.command else None)": "self._own"},
        work=("serial",),
        shared=True,
    ),
    "repeat": Defect(
        "a restored pool ignores what the nodes remember",
        "scheduling/lifecycle/adoption.py",
        {"    if not event.history and not event.unknown:": "    if True:"},
        ("restore controller",),
        ("serial", "array"),
        count=2,
    ),
    "clock": Defect(
        "the pool's clock jumps with its machine's",
        "controller/store/clock.py",
        {"return machines if abs(machines - own) <= TOLERANCE else own": "return machines"},
        ("shift controller's clock",),
        ("serial", "array"),
        count=1,
        lasts=10,
    ),
    "output": Defect(
        "a keeper passes on only the first 60,000 bytes of a read",
        "node/keeper/output/rank_output.py",
        {"(stream, time.time(), data)": "(stream, time.time(), data := data[:60_000])"},
        work=("flood",),
    ),
    "snapshot": Defect(
        "a job with a snapshot starts in the original folder",
        "node/files/preparation.py",
        {"    if command.snapshot is None:": "    if True:"},
        work=("snapshot",),
    ),
    "step": Defect(
        "a channel passes on only the first 16,000 bytes of a read",
        "node/keeper/channels/channel.py",
        {"os.read(descriptor, _CHUNK)": "os.read(descriptor, _CHUNK)[:16_000]"},
        work=("exec", "serial"),
    ),
    "booking": Defect(
        "no job keeps off a booked card",
        "scheduling/state/calendar.py",
        {"        if not (own or first or cards or nodes):": "        if True:"},
        work=("booking",),
    ),
    "process": Defect(
        "a rank has ended when its first process has",
        "node/keeper/supervisor.py",
        {"if not left.get(rank):": "if True:"},
    ),
    "lease": Defect(
        "a lease that has been undone stays in the ledger",
        "scheduling/leases/transitions.py",
        {'case "returning", "returned":': 'case "returning", "never":'},
    ),
    "device": Defect(
        "a released vGPU is not removed",
        "node/reconciler/leases.py",
        {"await self._probe.change(card, RemoveVgpu(found))": "pass"},
    ),
    "socket": Defect(
        "a daemon that stops leaves its socket",
        "daemon/local_node.py",
        {"remove_file(socket.path)": "pass", "remove_socket_folder(self.home)": "pass"},
    ),
    "file": Defect(
        "an MPI job's shared memory is not removed",
        "node/keeper/mpi/worlds.py",
        {"shutil.rmtree(world.shared_memory, ignore_errors=True)": "pass"},
    ),
    "memory": Defect(
        "an agent keeps 256 KiB for each message that it sends",
        "node/agent.py",
        {"self._link.send(": 'vars(self).setdefault("kept", []).append(b"x" * 2**18); self._link.send('},
    ),
    "account": Defect(
        "a job that exits with 0 counts as stopped",
        "scheduling/lifecycle/exit_status.py",
        {'Outcome("succeeded", exit_code=0)\n    exits.sort': 'Outcome("stopped")\n    exits.sort'},
    ),
    "traceback": Defect(
        "the controller trips over a node that leaves",
        "scheduling/lifecycle/nodes.py",
        {"    if node.leaving and not node.holdings:": "    if node.leaving and node.holdings[None]:"},
    ),
}


def with_defect(package, defect):
    """The text of the file that it changes."""
    text = (package / defect.file).read_text()
    for right, wrong in defect.edits.items():
        assert text.count(right) == 1, f"{defect.file} has {right!r} {text.count(right)} times"
        text = text.replace(right, wrong)
    return text


def complaints_with(defects):
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/tmp") as name:
        package = Path(shutil.copytree(Path(hirsel.__file__).parent, Path(name, "src/hirsel")))
        for defect in defects:
            (package / defect.file).write_text(with_defect(package, defect))
        work = {kind for defect in defects for kind in defect.work}
        faults = [
            fault._replace(lasts=max(fault.lasts, lasts))
            for count, kinds, lasts in dict.fromkeys((x.count, x.faults, x.lasts) for x in defects)
            for fault in plan(count, seed=1, gap=5, kinds=kinds)
        ]
        env, shared = {"PYTHONPATH": str(package.parent)}, any(defect.shared for defect in defects)
        patience = max(defect.patience for defect in defects)
        soak = Soak(Path(name), seed=1, env=env, patience=patience, shared=shared, work=work)
        return judge(soak.run(faults))


def main(words):
    groups = [word.split("+") for word in words or DEFECTS]
    if unknown := {check for group in groups for check in group} - DEFECTS.keys():
        sys.exit(f"there is no check {', '.join(sorted(unknown))}; choose among {', '.join(DEFECTS)}")
    missed = 0
    for group in groups:
        complaints = complaints_with([DEFECTS[check] for check in group])
        for check in group:
            missed += check not in complaints
            outcome = f"caught: {complaints[check][0]}" if check in complaints else "NOT CAUGHT"
            print(
                f"{check} ({DEFECTS[check].what}) {outcome}; all that failed: {list(complaints)}", flush=True
            )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
