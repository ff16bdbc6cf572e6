"""What it costs that output goes through the keeper.

The release before gave each rank its log files to write to. Comparing with it needs a package index.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from bench import at_least, compare, interleave, main, size, within
from installs import ROOT, install, released_source
from installs import warm_pool as installed_pool
from job_rate_peers import CLOCK
from pools import array_rate, client, fresh_home, hirsel, printed_time

TASKS, BYTES, STARTS = size(3000, 200), size(2**30, 2**25), size(15, 3)
LINE = "step 1234567: loss 0.123456, learning rate 0.000100, 1234.5 samples a second"


def printing_array() -> None:
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as name:
        top, python = Path(name), Path(sys.executable)
        ours = install(top / "ours", python, ROOT)
        theirs = install(top / "released", python, released_source(top / "source"))
        with installed_pool(ours) as first, installed_pool(theirs) as second:
            rates = interleave(
                5, *(partial(array_rate, each, TASKS, ("echo", LINE)) for each in (first, second))
            )
    measure = f"An array of {TASKS:,} jobs that each print a line"
    compare(measure, rates[0], "The release before", rates[1], " a second", at_least(0.9))


def large_output() -> None:
    """Each side is timed from its start until its last byte is in the page cache, on the same disk."""
    command = ["sh", "-c", f"yes '{LINE}' | head -c {BYTES}"]
    with fresh_home() as folder:
        hirsel("run", "true")

        def to_a_file() -> float:
            began = time.time()
            with open(folder / "plain", "wb") as file:
                subprocess.run(command, stdout=file, check=True)
            seconds = time.time() - began
            (folder / "plain").unlink()
            return BYTES / 2**20 / seconds

        def to_its_log() -> float:
            with client(folder) as pool:
                began = time.time()
                job = pool.submit(command).wait()
                seconds = time.time() - began
            kept = sum(
                path.stat().st_size for path in folder.glob("home/hosts/*/logs/**/*") if path.is_file()
            )
            assert job.state == "succeeded" and kept >= BYTES
            hirsel("prune", job.id)
            return BYTES / 2**20 / seconds

        ours, theirs = interleave(5, to_its_log, to_a_file)
    compare(f"A rank that prints {BYTES >> 20:,} MiB", ours, "To a file", theirs, " MiB/s", at_least(0.5))


def start_beside_a_flood() -> None:
    """The neighbour is `yes`, whose log is cut at 100 MB. A round is the median of a few starts."""
    with fresh_home() as folder:
        (folder / "config.toml").write_text('[node]\nmax_log = "100MB"\n')
        hirsel("up", "--cpus", "2", "--config", f"{folder}/config.toml")
        with client(folder) as pool:

            def start_ms() -> float:
                began = time.time()
                return (printed_time(pool.submit(CLOCK)) - began) * 1000

            def usual() -> float:
                return median(start_ms() for _ in range(STARTS))

            def flooded() -> float:
                flood = pool.submit(["yes"])
                while not next(flood.output(tail=1))["chunks"]:
                    time.sleep(0.01)
                found = usual()
                assert flood.show().state == "running"
                flood.cancel()
                flood.wait()
                hirsel("prune", flood.id)
                return found

            start_ms()
            ours, theirs = interleave(5, flooded, usual)
    compare("Submit to start while a neighbour floods its log", ours, "Alone", theirs, " ms", within(2))


if __name__ == "__main__":
    main(printing_array, large_output, start_beside_a_flood)
