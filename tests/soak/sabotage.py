"""`python -m soak.sabotage [CHECK...]`, as root in tests/: shows that each check of the soak can fail.

Each runs a short soak on a copy of the source that has one defect.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from soak.judge import judge
from soak.plan import plan
from soak.runner import Soak

import hirsel


class Defect(NamedTuple):
    what: str
    file: str
    edits: dict
    faults: tuple = ("kill rank",)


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


def complaints_with(defect):
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/tmp") as name:
        package = Path(shutil.copytree(Path(hirsel.__file__).parent, Path(name, "src/hirsel")))
        (package / defect.file).write_text(with_defect(package, defect))
        soak = Soak(Path(name), seed=1, env={"PYTHONPATH": str(package.parent)}, patience=40)
        return judge(soak.run(plan(4, seed=1, gap=5, kinds=defect.faults)))


def main(checks):
    if unknown := set(checks) - DEFECTS.keys():
        sys.exit(f"there is no check {', '.join(sorted(unknown))}; choose among {', '.join(DEFECTS)}")
    missed = 0
    for check in checks or DEFECTS:
        complaints = complaints_with(DEFECTS[check])
        missed += check not in complaints
        outcome = f"caught: {complaints[check][0]}" if check in complaints else "NOT CAUGHT"
        print(f"{check} ({DEFECTS[check].what}) {outcome}; all that failed: {list(complaints)}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
