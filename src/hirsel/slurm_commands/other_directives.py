"""This module turns the `#PBS` and `#BSUB` lines of a script into `sbatch`'s flags, as Slurm does."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hirsel.model.text import quoted
from hirsel.slurm_commands.directives import header_lines, split_words
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.flags import Flags, Given

_PBS = Flags("A= a= c= C= d= e= h I j= J= k= l= m= M= N= o= p= q= r= S= t= u= v= V W= z")
_PBS_ALIKE = {"A": "account", "a": "begin", "d": "chdir", "e": "error", "h": "hold", "J": "array"}
_PBS_ALIKE |= {"M": "mail-user", "N": "job-name", "o": "output", "q": "partition", "t": "array"}
_PBS_MAIL = {"a": "FAIL", "b": "BEGIN", "e": "END", "n": "NONE"}
_RESOURCES = {"nodes": "nodes", "select": "nodes", "ppn": "ntasks-per-node", "mpiprocs": "ntasks-per-node"}
_RESOURCES |= {"ncpus": "mincpus", "mem": "mem", "pmem": "mem-per-cpu", "procs": "ntasks"}
_RESOURCES |= dict.fromkeys(("gpus", "ngpus", "naccelerators"), "gpus-per-node")
_BSUB = Flags("e= J= m= M= n= o= P= q= W= x")
_BSUB_ALIKE = {"e": "error", "J": "job-name", "m": "nodelist", "M": "mem-per-cpu", "n": "ntasks"}
_BSUB_ALIKE |= {"o": "output", "P": "account", "q": "partition", "x": "exclusive"}
_ADVICE = "write it as an #SBATCH line, and pass --ignore-pbs"


def read_other_directives(script: str) -> Given:
    given: Given = []
    for letter, value in _flags_of(script, "#PBS", _PBS):
        given += [(_PBS_ALIKE[letter], value)] if letter in _PBS_ALIKE else _from_pbs(letter, value or "")
    for letter, value in _flags_of(script, "#BSUB", _BSUB):
        if letter == "W":
            given.append(("time", f"{value}:00" if ":" in (value or "") else value))
        else:
            given.append((_BSUB_ALIKE[letter], value))
    return given


def _flags_of(script: str, prefix: str, flags: Flags) -> Given:
    words = [word for number, text in header_lines(script, prefix) for word in split_words(text, number)]
    try:
        given, stray = flags.parse(words)
    except SlurmError as error:
        raise SlurmError(f"{prefix}: {error}; {_ADVICE}") from None
    if stray:
        raise SlurmError(f"Invalid {prefix} directive found in batch script: {quoted(stray[0])}")
    return given


def _from_pbs(letter: str, value: str) -> Iterator[tuple[str, str | None]]:
    if letter == "l":
        yield from _resources(value)
    elif letter == "m":
        yield "mail-type", ",".join(_PBS_MAIL.get(each, each) for each in value)
    elif letter == "r":
        yield "requeue" if value == "y" else "no-requeue", None
    elif letter == "v":
        yield "export", f"ALL,{value}"
    elif letter == "W" and value.startswith("depend="):
        yield "dependency", value.removeprefix("depend=")
    elif letter in "IuW":
        raise SlurmError(f"#PBS -{letter} is not supported; {_ADVICE}")
    elif letter not in "Vj":  # the environment is passed on and the streams are joined in any case
        note(f"#PBS -{letter} is ignored")


def _resources(text: str) -> Iterator[tuple[str, str | None]]:
    for part in re.split(r",|:(?=[a-zA-Z])", text):
        name, _, value = part.partition("=")
        if name == "walltime":
            yield "time", value if ":" in value else f"0:{value}"
        elif name in _RESOURCES:
            yield _RESOURCES[name], value
        else:
            note(f"#PBS -l {quoted(part)} is ignored")
