"""Spots a command that starts ranks of its own, which `-n` would multiply."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

from hirsel.model.spec import Needs
from hirsel.model.text import readable

_LAUNCHER = re.compile(
    r"(?:^|\s|/)(torchrun|torch\.distributed\.(?:run|launch)|accelerate launch|accelerate\.commands\.launch"
    r"|deepspeed|mpirun|mpiexec|horovodrun|fabric run|srun)(?:\s|$)"
)
_WRAPPERS = re.compile(r"python[0-9.]*|(ba|z|da)?sh|env|uv|conda|mamba|micromamba|poetry|pixi|time|nice")
_ONE_A_NODE = re.compile(r"--(node|machine)[-_]rank|--rdzv[-_]endpoint")


def launcher_warnings(argv: Sequence[bytes], needs: Needs) -> list[str]:
    if needs.ranks == 1 and not needs.each_node:
        return []
    words = [readable(word) for word in argv[:64]]
    wrapped = _WRAPPERS.fullmatch(posixpath.basename(words[0]))
    # What follows a script is the script's own business, such as `--strategy deepspeed`.
    script = next((at for at, word in enumerate(words) if word.endswith(".py") and " " not in word), 64)
    found = _LAUNCHER.search(" ".join(words[: script if wrapped else 2]))
    if not found or (not wrapped and found.start(1) >= len(words[0])):
        return []
    if (needs.each_node or needs.nodes == needs.ranks) and _ONE_A_NODE.search(" ".join(words)):
        return []
    copies = "a copy on every node" if needs.each_node else f"{needs.ranks} copies"
    return [
        f"this starts {copies} of {found[1]}, each of which starts ranks of its own. Hirsel sets "
        "torchrun's variables itself, so run the script directly: hirsel run -n N python train.py"
    ]
