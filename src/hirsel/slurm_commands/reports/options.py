"""This module reads the options that the reporting commands share."""

from __future__ import annotations

import os
import pwd
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from hirsel.client.line import Line
from hirsel.model.batch.ids import parse_id
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import Ref
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.flags import Flags, Given
from hirsel.slurm_commands.site import CLUSTER_NAME
from hirsel.slurm_commands.units import parse_count

MAX_IDS = 100_000
_ID = re.compile(r"([0-9]{1,18})(?:_([0-9]{1,18})|_\[([0-9,:%-]+)\]|_\*)?(?:\.([0-9]{1,9}|batch|extern))?")


class Options:
    """A command's flags. `variables` names the variable that stands in for each flag that is not given."""

    def __init__(self, flags: Flags, argv: list[str], variables: Mapping[str, str] = {}) -> None:
        self.flags = flags
        self.given: Given
        self.given, self.words = flags.parse(argv)
        named = dict(self.given)
        inherited = ((flag, os.environ.get(variable)) for flag, variable in variables.items())
        self.given[:0] = [(flag, value) for flag, value in inherited if value and flag not in named]
        self._last = dict(self.given)

    def __contains__(self, flag: str) -> bool:
        return flag in self._last

    def get(self, flag: str) -> str | None:
        return self._last.get(flag)

    def last_of(self, *flags: str) -> str | None:
        return next((flag for flag, _ in reversed(self.given) if flag in flags), None)

    def listed(self, flag: str, adds_up: bool = False) -> list[str]:
        """Return the items of a flag's value. A repeated flag replaces the earlier, unless it `adds_up`."""
        texts = [value for name, value in self.given if name == flag] if adds_up else [self.get(flag)]
        return [item for text in texts for item in split_list(text or "")]

    def refuse(self, reasons: Mapping[str, str]) -> None:
        for flag in filter(self.__contains__, reasons):
            raise SlurmError(f"--{flag} is not supported: {reasons[flag]}")

    def ignore(self, *flags: str) -> None:
        for flag in filter(self.__contains__, flags):
            note(f"--{flag} has no effect here, and is ignored")

    def check_clusters(self) -> None:
        for name in self.listed("clusters"):
            if name not in ("all", "-1", CLUSTER_NAME):
                raise SlurmError(f"No cluster '{name}' known; the only one is '{CLUSTER_NAME}'")

    def printed_help(self, usage: str) -> bool:
        """Answer `--help` and `--version`, and return whether one of them was given."""
        if "version" in self:
            from hirsel.slurm_commands import VERSION

            print(VERSION)
        elif "help" in self or "usage" in self:
            import textwrap

            letters = {flag: f"-{letter}|" for letter, flag in self.flags.short.items()}
            each = [
                f"{letters.get(x, '')}--{x.name}{'=' * x.takes_value}"
                for x in dict.fromkeys(self.flags.long.values())
            ]
            listing = textwrap.fill(" ".join(each), 100, break_on_hyphens=False)
            print(f"Usage: {usage}\nThese options are Slurm's, and some are refused:\n{listing}")
        return any(flag in self for flag in ("help", "usage", "version"))

    def repeat(self, report: Callable[[], None]) -> None:
        """Print a report, and with `--iterate` go on doing so."""
        pause = parse_count(self.get("iterate") or "", "--iterate") if "iterate" in self else None
        report()
        while pause:
            print(flush=True)
            time.sleep(pause)
            report()


def split_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    return [item.strip() for item in re.findall(r"(?:\[[^\]]*\]|[^,])+", text) if item.strip()]


class Named(NamedTuple):
    """A job or an element that a user has named, and perhaps one step of it."""

    ref: Ref
    step: str | None = None


def parse_ids(words: Iterable[str]) -> list[Named]:
    """Read ids such as `7`, `7_1`, `7_[1-3,5]` and `7.0`."""
    named: list[Named] = []
    for word in words:
        if not (match := _ID.fullmatch(word)):
            raise SlurmError(f"Invalid job id: {word}")
        if match[3] is None:
            named.append(Named(parse_id(f"{match[1]}_{match[2]}" if match[2] else match[1]), match[4]))
            continue
        runs = array_indices.parse_array(match[3])[0]
        if len(named) + array_indices.count(runs) > MAX_IDS:
            raise SlurmError(f"{word} names more than {MAX_IDS:,} jobs, which is the limit")
        named += (Named(Ref(int(match[1]), index), match[4]) for index in array_indices.each(runs))
    return named


def user_names(words: Iterable[str]) -> list[str]:
    """Return the names of users who are given by name or by number."""

    def name_of(word: str) -> str:
        try:
            return pwd.getpwuid(int(word)).pw_name if word.isdecimal() else word
        except (KeyError, OverflowError):
            return word

    return [name_of(word) for word in words]


def caller(line: Line | None) -> str:
    """Return the pool's name for this user, which with a token need not be this machine's."""
    return str(line.request("GET", "/v1/me")["user"]) if line else ""


def print_lines(lines: list[str]) -> None:
    if lines:
        sys.stdout.write("\n".join(lines) + "\n")
    sys.stdout.flush()
