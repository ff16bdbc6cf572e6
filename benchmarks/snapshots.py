"""What `--snapshot` costs a submission and a task."""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path

from bench import compare, interleave, limit, main, milliseconds, size, within
from pools import BIN, client, fresh_home, hirsel, rate_by_ends

FILES = size(10_000, 200)
MEGABYTES = size(200, 10)
TASKS = size(5000, 50)


def _run(folder: Path, *words: str | Path) -> float:
    return milliseconds(lambda: subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL))


def _submit(project: Path, *options: str) -> float:
    """The job never starts, so that no node's work is counted."""
    return _run(project, BIN / "hirsel", "submit", "--begin", "+1d", *options, "true")


def _project(folder: Path, files: int, each: int) -> Path:
    """A work tree with 100 files to a folder, in a pool that runs."""
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    project = folder / "project"
    for number in range(files):
        (path := project / f"package{number // 100}/module{number}.py").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(os.urandom(each))
    (project / ".gitignore").write_text("*.pyc\n.venv/\n/data/\nbuild/\n*.egg-info/\n")
    hirsel("up")
    return project


def _commit(project: Path) -> None:
    time.sleep(1.1)  # git reads every file that is as new as its index
    identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost", "-c", "gc.auto=0")
    for words in (("init", "-q"), ("add", "-A"), (*identity, "commit", "-qm", "all"), ("status",)):
        _run(project, "git", *words)


def unchanged() -> None:
    with fresh_home() as folder:
        _commit(project := _project(folder, FILES, 1000))
        for _ in range(2):
            _submit(project, "--snapshot")
        ours, git = interleave(
            15,
            lambda: _submit(project, "--snapshot") - _submit(project),
            lambda: _run(project, "git", "status"),
        )
    compare(
        f"Submitting {FILES:,} unchanged files, beyond a plain job",
        ours,
        "`git status`",
        git,
        " ms",
        within(3),
    )


def first() -> None:
    def one_round(megabytes: int) -> tuple[float, float, float]:
        with fresh_home() as folder:
            project = _project(folder, megabytes * 5, 200 * 1024)
            _submit(project)
            os.sync()
            tar = _run(folder, "sh", "-c", "tar cf project.tar project && sync project.tar")
            began = time.perf_counter()
            command = [BIN / "hirsel", "submit", "--begin", "+1d", "--snapshot", "true"]
            with subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL) as submission:
                _, status, usage = os.wait4(submission.pid, 0)
            assert status == 0
            return (time.perf_counter() - began) * 1000, tar, usage.ru_maxrss / 1024

    (rounds,) = interleave(5, lambda: one_round(MEGABYTES))
    ours, tar, memory = zip(*rounds, strict=True)
    compare(f"The first submission of {MEGABYTES} MB", ours, "`tar` and fsync", tar, " ms", within(2))
    growth = one_round(MEGABYTES * 3)[2] - max(memory)
    limit(f"Further RAM to submit a snapshot of {MEGABYTES * 3} MB", [max(growth, 0)], " MiB", 16)


def tasks() -> None:
    def cost(snapshot: bool) -> float:
        began = time.time()
        job = pool.submit(["true"], cwd=project, array=range(TASKS), snapshot=snapshot)
        return 1000 / rate_by_ends(began, [job.wait()], TASKS)

    with fresh_home() as folder:
        _commit(project := _project(folder, FILES, 1000))
        with client(folder) as pool:
            pool.submit(["true"], cwd=project, snapshot=True).wait()
            ours, plain = interleave(3, lambda: cost(True), lambda: cost(False))
    measure = f"Each of {TASKS:,} tasks in a snapshot of {FILES:,} files, with its unpacking"
    compare(measure, ours, "A plain task", plain, " ms", within(2))


if __name__ == "__main__":
    main(unchanged, first, tasks)
