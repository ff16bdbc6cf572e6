"""How soon a long listing begins, how much memory it takes, and what its late pages cost."""

from __future__ import annotations

import contextlib
import re
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import compare, interleave, main, milliseconds, size, within
from pools import BIN, client, fresh_home, hirsel
from stores import copy_last_job

FEW, MANY = 5_000, 1_000_000
EARLY, LATE, HISTORY = size((4_000, 40_000, 100_000), (3_000, 5_000, 8_000))


@contextlib.contextmanager
def _listing(*words: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([BIN / "hirsel", "jobs", *words], stdout=subprocess.PIPE) as command:
        try:
            yield command
        finally:
            command.kill()


def _first_row_ms(*words: str) -> float:
    began = time.perf_counter()
    with _listing(*words) as command:
        assert command.stdout.readline() and command.stdout.readline(), "nothing was listed"
        return (time.perf_counter() - began) * 1000


def _peak_mib(*words: str) -> tuple[float, float]:
    """The command's peak memory once it has printed `EARLY` jobs, and once it has printed `LATE`."""
    start, peaks = b"  {" if "--json" in words else b"", []
    with _listing(*words) as command:
        for count, _ in enumerate((line for line in command.stdout if line.startswith(start)), 1):
            if count in (EARLY, LATE):
                status = Path(f"/proc/{command.pid}/status").read_text()
                peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024)
            if count == LATE:
                break
    early, late = peaks
    return early, late


def _memory_row(name: str, *words: str) -> None:
    early, late = _peak_mib(*words)
    compare(
        f"{name}: peak memory after {LATE:,} rows", [late], f"After {EARLY:,}", [early], " MiB", within(1.2)
    )


def tasks() -> None:
    """The arrays wait for another job, so the pool has nothing else to do."""
    with fresh_home() as folder:
        first = hirsel("submit", "sleep", "1d").strip()
        many, few = (
            hirsel("submit", "--after", first, "--array", f"0-{count - 1}", "true").strip()
            for count in (MANY, FEW)
        )
        for flags in ((), ("--json",)):
            name = f"`{' '.join(('hirsel jobs ID', *flags))}` for {MANY:,} tasks"
            ours, theirs = interleave(
                3, partial(_first_row_ms, many, *flags), partial(_first_row_ms, few, *flags)
            )
            compare(f"{name}: first row", ours, f"For {FEW:,}", theirs, " ms", within(1.5))
            _memory_row(name, many, *flags)
        with client(folder) as pool:

            def page_ms(after: int) -> float:
                return milliseconds(lambda: pool.request("GET", f"/v1/jobs/{many}/tasks", {"after": after}))

            last, first_page = interleave(7, lambda: page_ms(MANY - 1001), lambda: page_ms(0))
        compare(f"The last page of {MANY:,} tasks", last, "The first", first_page, " ms", within(1.5))


def history() -> None:
    """The history is one job that really ran, and copies of its rows (see `stores.py`)."""
    with fresh_home() as folder:
        hirsel("wait", hirsel("submit", "true").strip())
        hirsel("down")
        copy_last_job(folder, HISTORY)
        hirsel("up")
        _memory_row(f"`hirsel jobs --all` for {HISTORY:,} jobs", "--all")


if __name__ == "__main__":
    main(tasks, history)
