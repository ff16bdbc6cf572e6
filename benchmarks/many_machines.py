"""How fast a gang starts, and what many idle nodes cost the controller. The second needs 8 GiB of RAM."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import dashboard
from bench import CannotRun, compare, faster, interleave, limit, main, size
from pools import BIN, command_ms, controller, cpu_percent, fresh_home, hirsel, joined_nodes

NODES = size(200, 3)


def _until_both_run(*launcher: str | Path, script: Path) -> float:
    """Milliseconds from starting the command until the later rank is in its first line of Python."""
    began = time.time()
    done = subprocess.run([*launcher, script], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    first, second = (float(line.split()[-1]) for line in done.stdout.splitlines())
    return (max(first, second) - began) * 1000


def gang() -> None:
    if not (BIN / "torchrun").exists():
        raise CannotRun("needs PyTorch: `pip install '.[bench]'`")
    with fresh_home() as folder:
        script = folder / "stamp.py"
        script.write_text("import os, time\nos.write(1, b'%f\\n' % time.time())\n")
        hirsel("up", "--cpus", "2")
        ours, theirs = interleave(
            3,
            lambda: _until_both_run(BIN / "hirsel", "run", "-n", "2", sys.executable, script=script),
            lambda: _until_both_run(BIN / "torchrun", "--nproc-per-node", "2", script=script),
        )
    measure = "A 2-rank job, from the command until both ranks run"
    compare(measure, ours, "`torchrun`", theirs, " ms", faster(5))


def nodes() -> None:
    with joined_nodes(NODES, "--name", "head", "--cpus", "2") as folder:
        percent = cpu_percent([controller()], size(15, 1))
        table, as_json = interleave(
            5,
            lambda: command_ms(BIN / "hirsel", "status"),
            lambda: command_ms(BIN / "hirsel", "status", "--json"),
        )
        limit(f"The controller of {NODES} idle nodes of 8 cards", [percent], "% of a core", 25)
        limit(f"`hirsel status` with {NODES} nodes", table, " ms", 500)
        limit(f"`hirsel status --json` with {NODES} nodes", as_json, " ms", 500)
        dashboard.at_scale(folder, NODES)  # here, because such a pool takes a minute to make


if __name__ == "__main__":
    main(gang, nodes)
