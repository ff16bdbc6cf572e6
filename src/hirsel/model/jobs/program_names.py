"""This module says which program a command runs, so that `--gpu auto` knows it again.

A program is its script, module or command, in its folder. Its arguments are left out, as is whatever only
starts it, so `python train.py --lr 1` and `uv run torchrun ./train.py` run the same program.
"""

from __future__ import annotations

import hashlib
import posixpath
import re
import shlex
from collections.abc import Sequence
from itertools import dropwhile

from hirsel.model.jobs.spec import Command
from hirsel.model.text import readable

_PYTHON = r"(?:i?python|pypy)[0-9.]*t?"
_SHELL = r"(?:ba|z|da|k)?sh"
_TAKES_A_MODULE = rf"{_PYTHON}|uv|torchrun|accelerate|deepspeed|torch\.distributed\.(?:run|launch)"
_STARTER = (
    rf"{_TAKES_A_MODULE}|{_SHELL}|accelerate\.commands\.launch|cProfile|mpi4py|julia|Rscript|uvx|conda|mamba"
    r"|micromamba|poetry|pixi|pdm|pipenv|hatch|env|exec|time|timeout|nice|ionice|nohup|stdbuf|taskset|numactl"
    r"|xvfb-run|srun|mpirun|mpiexec|horovodrun|fabric|apptainer|singularity"
)
_SETUP = r"\.|source|export|set|unset|module|ulimit|echo|mkdir|sleep|tee|eval|date|hostname|nvidia-smi"
_FILLER = r"run|launch|activate|[0-9.,-]+[smhd]?|\w+=.*|.*\.sif"
"""Between a starter and its program stand subcommands, amounts, variables and images."""
_NO_VALUE = r"--|-[uBEIOPSsqvxeli]+|--(?:no[-_].*|frozen|locked|quiet|standalone|unbuffered|nv|.*=.*)"
_SCRIPT = r".*\.(?:py|sh|bash|jl|R|ipynb)"
_MOST_WORDS, _MOST_CHARACTERS, _MOST_COMMANDS, _MOST_IN_A_LINE, _MOST_DEPTH = 256, 32_768, 1000, 1000, 3
"""No more of a command is looked at."""
_LONGEST_NAME = 400


def program_name(command: Command) -> str:
    """Name the command's program. A batch script in a shell's language is known by what it runs.

    Tools write such scripts by the hundred, each under a new name.
    """
    folder, script = readable(command.cwd), command.batch and command.batch.script
    if script and re.match(rf"#!.*[/ ]{_SHELL}\b", text := _start_of(script)):
        name = _in_shell(text, folder, 1)
    else:
        name = _program([_start_of(word) for word in command.argv[:_MOST_WORDS]], folder, 0)
    if command.container:
        image = re.sub(r"(:[^/@]*)?(@.*)?$", "", readable(command.container.image), count=1)
        name = f"{name} (image {image})"
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}... {_digest(name)}"


def _program(words: Sequence[str], folder: str, depth: int) -> str:
    starter, option = "", ""
    for word in words:
        before, option = option, ""
        if re.fullmatch("-[a-zA-Z]*c", before) and re.fullmatch(_SHELL, starter) and depth < _MOST_DEPTH:
            return _in_shell(word, folder, depth + 1)
        if re.fullmatch("-[a-zA-Z]*c", before) and re.fullmatch(_PYTHON, starter):
            return _inline(word, folder)
        is_module = re.fullmatch("-[uB]*m|--module", before) and re.fullmatch(_TAKES_A_MODULE, starter)
        is_value = before and not re.fullmatch(_NO_VALUE, before)
        if word.startswith("-"):
            option = word
        elif re.fullmatch(_STARTER, posixpath.basename(word)):
            starter = posixpath.basename(word)
        elif is_module:
            return f"{word} in {folder}"
        elif re.fullmatch(_FILLER, word, re.DOTALL):
            continue
        elif re.fullmatch(_SCRIPT, word) or ("/" in word and not is_value):
            return posixpath.normpath(posixpath.join(folder, word))
        elif not is_value:
            return f"{word} in {folder}"
    return f"{posixpath.basename(words[0])} in {folder}"


def _in_shell(text: str, folder: str, depth: int) -> str:
    """Name the programs in a shell's text. Where it runs any script, its other commands only prepare."""
    scripts, others = [], []
    for line in re.split(r"&&|[;|\n]", text.replace("\\\n", " "))[:_MOST_COMMANDS]:
        try:
            words = shlex.split(line[:_MOST_IN_A_LINE], comments=True)
        except ValueError:  # a separator stood within quotes
            words = line[:_MOST_IN_A_LINE].split()
        words = list(dropwhile(lambda word: "=" in word or word in ("if", "then", "else", "do"), words))
        if len(words) > 1 and words[0] == "cd":
            folder = folder if "$" in words[1] else posixpath.normpath(posixpath.join(folder, words[1]))
        elif not words or re.fullmatch(_SETUP, words[0]) or words[1:2] == ["activate"]:
            continue
        elif "/" in words[0] or re.fullmatch(f"{_STARTER}|{_SCRIPT}", words[0]):
            scripts.append(_program(words, folder, depth))
        else:
            others.append(_program(words, folder, depth))
    return " and ".join(dict.fromkeys(scripts or others)) or _inline(text, folder)


def _start_of(text: bytes) -> str:
    return readable(text[:_MOST_CHARACTERS])


def _inline(code: str, folder: str) -> str:
    return f"the code {_digest(code)} in {folder}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
