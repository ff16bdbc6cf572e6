"""This tree beside the latest release, and on conda-forge's Python beside Debian's.

Each is installed with pip in an environment of its own, so this needs a package index and `micromamba`.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import CannotRun, at_least, compare, interleave, main, size, within
from pools import array_rate, command_ms, fresh_home

ROOT = Path(__file__).parents[1]
RELEASE = "583436a"
DEBIAN = Path("/usr/bin/python3")
TASKS = size(5000, 200)


def install(folder: Path, python: Path, source: Path) -> Path:
    """Return the `hirsel` command of a new environment."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", source], check=True, capture_output=True)
    return folder / "bin/hirsel"


def released_source(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise CannotRun(f"this clone lacks the release {RELEASE}")
    folder.mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def conda_python(folder: Path, version: str) -> Path:
    if not shutil.which("micromamba"):
        raise CannotRun("there is no micromamba")
    create = ["micromamba", "create", "--quiet", "-y", "-p", folder, "-c", "conda-forge", f"python={version}"]
    subprocess.run(create, check=True, capture_output=True)
    return folder / "bin/python"


@contextlib.contextmanager
def warm_pool(command: Path) -> Iterator[Path]:
    with fresh_home() as folder:
        for words in (("up", "--cpus", "2"), ("run", "true")):
            subprocess.run([command, *words], stdin=subprocess.DEVNULL, capture_output=True, check=True)
        array_rate(folder, size(500, 50))
        yield folder


def run_ms(command: Path, folder: Path) -> float:
    os.environ["HIRSEL_HOME"] = f"{folder}/home"
    return command_ms(command, "run", "true")


def side_by_side(ours: Path, where: str, theirs: Path, peer: str) -> None:
    with warm_pool(ours) as first, warm_pool(theirs) as second:
        rates = interleave(9, *(partial(array_rate, folder, TASKS) for folder in (first, second)))
        times = interleave(40, partial(run_ms, ours, first), partial(run_ms, theirs, second))
    compare(f"An array's rate {where}", rates[0], peer, rates[1], " a second", at_least(0.9))
    compare(f"`hirsel run true` {where}", times[0], peer, times[1], " ms", within(1.1))


def installs() -> None:
    if not DEBIAN.exists():
        raise CannotRun(f"there is no {DEBIAN}")
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as name:
        top = Path(name)
        debian = install(top / "debian", DEBIAN, ROOT)
        released = install(top / "released", DEBIAN, released_source(top / "source"))
        side_by_side(debian, "on Debian's Python", released, "The release before")
        for version in ("3.11", "3.14"):
            conda = install(top / version, conda_python(top / f"conda-{version}", version), ROOT)
            side_by_side(conda, f"on conda-forge's Python {version}", debian, "Debian's 3.11")


if __name__ == "__main__":
    main(installs)
