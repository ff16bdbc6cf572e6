"""What a command costs on one machine, and what an idle pool does."""

from __future__ import annotations

import sys
import time

from bench import compare, interleave, limit, main, size, within
from pools import BIN, command_ms, controller, cpu_percent, fresh_home, hirsel


def warm() -> None:
    with fresh_home():
        hirsel("run", "true")
        ours, theirs = interleave(
            20,
            lambda: command_ms(BIN / "hirsel", "run", "true"),
            lambda: command_ms(sys.executable, "-c", "pass"),
        )
    compare("`hirsel run true` on a running pool", ours, "`python -c pass`", theirs, " ms", within(5))


def cold() -> None:
    def first_run() -> float:
        with fresh_home():
            return command_ms(BIN / "hirsel", "run", "true")

    ours, theirs = interleave(5, first_run, lambda: command_ms(sys.executable, "-c", "import distributed"))
    peer = '`python -c "import distributed"`'
    compare("`hirsel run true` with no pool running", ours, peer, theirs, " ms", within(3))


def idle() -> None:
    with fresh_home():
        hirsel("up", "--simulate", "a100-80gb:4")
        hirsel("run", "true")
        daemon = controller()
        processes = [daemon, *daemon.children(recursive=True)]
        time.sleep(size(3, 1))
        percent = cpu_percent(processes, size(20, 1))
        resident = sum(process.memory_info().rss for process in processes) / 2**20
    limit(
        f"An idle pool of 4 simulated cards, all its {len(processes)} processes", [percent], "% of a core", 1
    )
    limit("The memory of an idle pool's processes", [resident], " MiB", 150)


if __name__ == "__main__":
    main(warm, cold, idle)
