"""This module reads a command line as GNU's `getopt_long` does, which is how Slurm reads its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import UsageError

Given = list[tuple[str, str | None]]
"""Flags in the order given, each by its first long name, and with its value if it has one."""


class Flag(NamedTuple):
    name: str
    takes_value: bool
    needs_value: bool


class Flags:
    """This is a command's table of flags, made from text such as `h|noheader j|jobs|job= exclusive=?`.

    `=` marks a flag that needs a value, and `=?` one that may have a value attached. Of two entries with
    the same spelling, the later holds.
    """

    def __init__(self, table: str) -> None:
        self.short: dict[str, Flag] = {}
        self.long: dict[str, Flag] = {}
        for entry in table.split():
            spellings, equals, optional = entry.partition("=")
            names = spellings.split("|")
            name = next((name for name in names if len(name) > 1), names[0])
            flag = Flag(name, bool(equals), bool(equals) and not optional)
            for spelling in names:
                (self.long if len(spelling) > 1 else self.short)[spelling] = flag

    def parse(self, argv: Iterable[str], interspersed: bool = True) -> tuple[Given, list[str]]:
        """Return the flags, and the other words. Unless `interspersed`, no flag follows such a word."""
        given: Given = []
        words: list[str] = []
        rest = deque(argv)
        while rest:
            word = rest.popleft()
            if word == "--":
                break
            if word.startswith("--"):
                given.append(self._long(word, rest))
            elif word.startswith("-") and word != "-":
                given += self._short(word, rest)
            else:
                words.append(word)
                if not interspersed:
                    break
        return given, [*words, *rest]

    def _long(self, word: str, rest: deque[str]) -> tuple[str, str | None]:
        typed, equals, value = word[2:].partition("=")
        flag = self.long.get(typed) or self._abbreviated(typed, word)
        if equals and not flag.takes_value:
            raise UsageError(f"option '--{flag.name}' doesn't allow an argument")
        if flag.needs_value and not equals:
            if not rest:
                raise UsageError(f"option '--{flag.name}' requires an argument")
            return flag.name, rest.popleft()
        return flag.name, value if equals else None

    def _abbreviated(self, typed: str, word: str) -> Flag:
        found = {flag for spelling, flag in self.long.items() if typed and spelling.startswith(typed)}
        if not found:
            raise UsageError(f"unrecognized option {quoted(word)}")
        if len(found) > 1:
            names = " ".join(sorted(f"'--{flag.name}'" for flag in found))
            raise UsageError(f"option {quoted(word)} is ambiguous; possibilities: {names}")
        return found.pop()

    def _short(self, word: str, rest: deque[str]) -> Given:
        given: Given = []
        for after, letter in enumerate(word[1:], 2):
            if (flag := self.short.get(letter)) is None:
                raise UsageError(f"invalid option -- {quoted(letter)}")
            if not flag.takes_value:
                given.append((flag.name, None))
            elif word[after:] or not flag.needs_value:
                return [*given, (flag.name, word[after:] or None)]
            elif rest:
                return [*given, (flag.name, rest.popleft())]
            else:
                raise UsageError(f"option requires an argument -- {quoted(letter)}")
        return given
