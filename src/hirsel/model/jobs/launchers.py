"""This module spots a command that starts ranks of its own, which `-n` would multiply."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.text import readable

_LAUNCHER = re.compile(
    r"(torchrun|torch\.distributed\.(?:run|launch)|accelerate launch|accelerate\.commands\.launch"
    r"|deepspeed|mpirun|mpiexec|horovodrun|fabric run|srun)(?: |$)"
)
_WRAPPERS = re.compile(
    r"python[0-9.]*|(ba|z|da)?sh|env|uv|conda|mamba|micromamba|poetry|pixi|time|timeout|nice|nohup"
    r"|apptainer|singularity"
)
_TAKES_A_NAME = ("-n", "--name", "-p", "--prefix", "--with", "--extra", "activate", "cd", "install")
"""What follows these is an environment, a folder or a package, which is often named for its launcher."""
_ONE_A_NODE = re.compile(r"--(node|machine)[-_]rank|--rdzv[-_]endpoint")


def launcher_warnings(argv: Sequence[bytes], needs: ResourceRequest) -> list[str]:
    if needs.widest == 1 and not needs.each_node:
        return []
    words = [readable(word[:4096]) for word in argv[:64]]
    if (launcher := _launcher_in(words)) is None:
        return []
    if (needs.each_node or needs.nodes == needs.widest) and _ONE_A_NODE.search(" ".join(words)):
        return []
    copies = "a copy on every node" if needs.each_node else f"{needs.widest} copies"
    advice = (
        "Hirsel sets torchrun's variables itself, so run the script directly: hirsel run -n N python train.py"
    )
    if launcher in ("mpirun", "mpiexec", "srun"):
        advice = f"Run the program directly with --mpi, or add --launcher to start {launcher} once"
    return [f"this starts {copies} of {launcher}, each of which starts ranks of its own. {advice}"]


def _launcher_in(words: list[str]) -> str | None:
    program = posixpath.basename(words[0])
    if not _WRAPPERS.fullmatch(program):
        return _launcher_at([program, *words[1:2]])
    for command in re.split(r"[;&|\n]", " ".join(words[1:])):
        parts = [program, *command.split()]
        for at in range(1, len(parts)):
            if parts[at - 1] not in _TAKES_A_NAME and (launcher := _launcher_at(parts[at : at + 2])):
                return launcher
            # What follows a script is the script's own business, such as `--strategy deepspeed`.
            if parts[at].endswith((".py", ".sh")) or parts[at - 1] == "-m":
                break
    return None


def _launcher_at(words: list[str]) -> str | None:
    found = _LAUNCHER.match(" ".join([posixpath.basename(words[0]), *words[1:]]))
    return found[1] if found else None
