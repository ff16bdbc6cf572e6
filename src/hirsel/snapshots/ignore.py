"""This module matches paths against patterns in the format of `.gitignore`.

The patterns of one file become one regular expression, so a path costs one match however many there are.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_CONFIG_BYTES
from hirsel.model.text import readable

GIT_FILE, OWN_FILE = b".gitignore", b".hirselignore"
_TOKEN = re.compile(rb"\\.|\*+|\[[!^]?+\]?+(?:\[:[a-z]+:\]|\\.|[^\]])*+\]|.", re.DOTALL)
_MEMBER = re.compile(rb"\[:([a-z]+):\]|(\\.|.)(?:-(\\.|.))?", re.DOTALL)
_ANY_DEPTH = re.compile(rb"\*{2,}")
_CLASSES = {
    b"alnum": rb"a-zA-Z0-9",
    b"alpha": rb"a-zA-Z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb"\s",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9a-fA-F",
}


class _Matcher(NamedTuple):
    """This holds patterns, the latest first. The empty group that ends each tells which one matched."""

    expression: re.Pattern[bytes]
    numbers: list[int]

    def latest(self, text: bytes) -> int:
        match = self.expression.fullmatch(text)
        return self.numbers[match.lastindex - 1] if match and match.lastindex else -1


class Patterns:
    """These are the patterns of one file, which apply to the paths that begin with `prefix`."""

    def __init__(self, text: bytes, prefix: bytes) -> None:
        self._skipped, self._ignores = len(prefix), list[bool]()
        groups: list[list[tuple[bytes, int]]] = [[], [], [], []]
        for line in re.split(rb"\r?\n|\r\Z" if b"\n" in text else rb"\r", text):  # `Icon[\r]` is a pattern
            stripped = line.rstrip(b" ")
            line = line[: len(stripped) + (len(stripped) - len(stripped.rstrip(b"\\"))) % 2]
            if line.startswith(b"#") or not (glob := line.removeprefix(b"!").removesuffix(b"/")):
                continue
            anchored, pattern = b"/" in glob, (_translate(glob.removeprefix(b"/")), len(self._ignores))
            self._ignores.append(not line.startswith(b"!"))
            groups[2 + anchored].append(pattern)
            if not line.endswith(b"/"):
                groups[anchored].append(pattern)
        matchers = [
            _Matcher(re.compile(b"|".join(x + b"()" for x, _ in g[::-1]), re.DOTALL), [n for _, n in g[::-1]])
            for g in groups
        ]
        self._for_files, self._for_folders = matchers[:2], matchers[2:]

    def verdict(self, path: bytes, name: bytes, is_folder: bool) -> bool | None:
        """Say whether the last pattern that matches ignores the path, or return `None` if none does."""
        by_name, by_path = self._for_folders if is_folder else self._for_files
        number = max(by_name.latest(name), by_path.latest(path[self._skipped :]))
        return None if number < 0 else self._ignores[number]


class Rules(NamedTuple):
    """These are the patterns that apply in one folder, the innermost first."""

    git: tuple[Patterns, ...] = ()
    own: tuple[Patterns, ...] = ()
    """Those of `.hirselignore`, which outrank git's."""

    def within(self, folder: bytes, prefix: bytes) -> Rules:
        """Return the rules for a subfolder, whose paths begin with `prefix`."""
        git, own = (read_patterns(os.path.join(folder, name), prefix) for name in (GIT_FILE, OWN_FILE))
        if git and os.path.islink(os.path.join(folder, GIT_FILE)):  # git follows no such link
            git = ()
        return Rules(git + self.git, own + self.own)

    def ignores(self, path: bytes, name: bytes, is_folder: bool, tracked: bool = False) -> bool:
        """Say whether a path is left out. As in git, `.gitignore` has no say over one that is tracked."""
        for patterns in self.own if tracked else self.own + self.git:
            if (verdict := patterns.verdict(path, name, is_folder)) is not None:
                return verdict
        return False


def read_patterns(path: bytes, prefix: bytes) -> tuple[Patterns, ...]:
    if not os.path.isfile(path):
        return ()
    with open(path, "rb") as file:
        text = file.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise BadRequest(f"{readable(path)} is larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    if text.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = text.decode("utf-16", "replace").encode()
    return (Patterns(text.removeprefix(b"\xef\xbb\xbf"), prefix),)


def _translate(glob: bytes) -> bytes:
    """Return a glob's expression. Each star but the last takes its first match, so none takes long."""
    runs: list[list[bytes]] = [[]]
    names = [b""]
    for token in _TOKEN.findall(glob):  # a slash within brackets divides nothing
        names[-1:] = [names[-1], b""] if token == b"/" else [names[-1] + token]
    *folders, last = names
    for name in folders:
        if _ANY_DEPTH.fullmatch(name):
            runs.append([])
        else:
            runs[-1].append(_translate_name(name) + b"/")
    runs[-1].append(b".+" if _ANY_DEPTH.fullmatch(last) else _translate_name(last))
    return _joined([b"".join(run) for run in runs], rb"(?:[^/]+/)*")


def _translate_name(glob: bytes) -> bytes:
    runs = [b""]
    for token in _TOKEN.findall(glob):
        if token.startswith(b"*"):
            runs.append(b"")
        elif token in (b"[", b"\\"):  # git matches nothing with a pattern that is left open
            runs[-1] += b"(?!)"
        elif token.startswith(b"["):
            runs[-1] += _translate_class(token[1:-1])
        else:
            runs[-1] += b"[^/]" if token == b"?" else re.escape(token[-1:])
    return _joined(runs, b"[^/]*")


def _joined(runs: list[bytes], gap: bytes) -> bytes:
    middle = b"".join(b"(?>%s?%s)" % (gap, run) for run in runs[1:-1])
    return runs[0] + middle + (gap + runs[-1] if runs[1:] else b"")


def _translate_class(body: bytes) -> bytes:
    negated, members = body[:1] in b"!^", b""
    for name, first, last in _MEMBER.findall(body[negated:]):
        if name:
            members += _CLASSES.get(name, b"")
        else:
            members += b"\\x%02x-\\x%02x" % (first[-1], max(first[-1], (last or first)[-1]))
    return b"(?!/)[%s%s]" % (b"^" * negated, members) if members else b"(?!)"
