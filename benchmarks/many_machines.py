"""How fast a gang starts, and what many idle nodes cost the controller. The second needs 8 GiB of RAM.

Usage: python benchmarks/many_machines.py [gang] [nodes]
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil
from bench import BIN, chosen, cpu_percent, fresh_home, hirsel, row, seconds

NODES = 200


def _until_both_run(*launcher: str | Path, script: Path) -> float:
    """From starting the command until the later rank is in its first line of Python."""
    began = time.time()
    done = subprocess.run([*launcher, script], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    first, second = (float(line.split()[-1]) for line in done.stdout.splitlines())
    return max(first, second) - began


def gang() -> None:
    with fresh_home() as folder:
        script = folder / "stamp.py"
        script.write_text("import os, time\nos.write(1, b'%f\\n' % time.time())\n")
        hirsel("up", "--cpus", "2")
        pairs = [
            (
                _until_both_run(BIN / "hirsel", "run", "-n", "2", sys.executable, script=script),
                _until_both_run(BIN / "torchrun", "--nproc-per-node", "2", script=script),
            )
            for _ in range(9)
        ]
    ours, theirs = (median(column) * 1000 for column in zip(*pairs, strict=True))
    measure, ratio = "A 2-rank job, from the command until both ranks run", theirs / ours
    row(
        measure,
        f"{ours:.0f} ms ({ratio:.1f}x faster)",
        f"`torchrun`: {theirs:,.0f} ms",
        "5x faster",
        ratio >= 5,
    )


def nodes() -> None:
    with fresh_home() as folder:
        hirsel("up", "--listen", "127.0.0.1:0")
        command = [sys.executable, Path(__file__).with_name("many_nodes.py"), folder, str(NODES)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as farm:
            print(hirsel("invite").strip(), file=farm.stdin, flush=True)
            assert farm.stdout is not None and farm.stdout.readline() == "joined\n"
            controller = psutil.Process(json.loads(hirsel("status", "--json"))["controller"]["pid"])
            percent = cpu_percent([controller], 60)
            table, as_json = (
                median(seconds(BIN / "hirsel", "status", *flags) for _ in range(9))
                for flags in ([], ["--json"])
            )
            up = [node for node in json.loads(hirsel("status", "--json"))["nodes"] if node["state"] == "up"]
            assert sum(len(node["gpus"]) == 8 for node in up) >= NODES
            assert " left" not in next(folder.glob("home/hosts/*/hirsel.log")).read_text()
    row(
        f"The controller of {NODES} idle nodes of 8 cards",
        f"{percent:.1f}% of a core",
        "",
        "under 25%",
        percent < 25,
    )
    took = f"{table:.2f} s; {as_json:.2f} s with `--json`"
    row("`hirsel status` in that pool", took, "", "under 0.5 s", max(table, as_json) < 0.5)


if __name__ == "__main__":
    for benchmark in chosen(gang, nodes):
        benchmark()
