"""This module notices a gang that uses MPI while its ranks are not one world, and so must be warned."""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
from collections.abc import Sequence

from hirsel.model.messages import Warned
from hirsel.model.mpi import FORGOT_MPI, NEVER_JOINED
from hirsel.node.keeper.driver import Driver
from hirsel.node.keeper.mpi.worlds import Worlds
from hirsel.node.keeper.processes import has_loaded
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.reading import read_start
from hirsel.node.launch.protocol import clock

_LIBRARY = re.compile(rb"libmpi(ch|_[a-z_0-9]+|-[0-9a-f]+)?\.so")
_IMPORT = re.compile(rb"^(from|import) mpi4py", re.MULTILINE)
_SHELL = re.compile(rb"#!.{0,80}sh\b")
_COMMENT = re.compile(rb"(?m)(^|\s)#.*")
_PATH = re.compile(rb"(?<![-+\w./])(?:[-+\w]*[./][-+\w./]+|mpi4py)")
_FIRST_LOOK, _LONGEST_GAP = 0.1, 30.0
_TIME_TO_JOIN = 60.0


class MpiDetector:
    """This class looks for MPI in a gang's program, and later in the libraries that it has loaded."""

    def __init__(self, worlds: Worlds, driver: Driver) -> None:
        self._worlds, self._driver = worlds, driver
        self._due: dict[Rank, float] = {}

    def watch(self, rank: Rank, argv: Sequence[bytes]) -> list[Warned]:
        """Begin to watch a rank, from the job's folder.

        A program that ends quickly can only be told by its files.
        """
        if not rank.start.mpi and _names_mpi(argv, rank.program):
            return [_warn(rank, FORGOT_MPI)]
        self._due[rank] = clock() + (_TIME_TO_JOIN if rank.start.mpi else _FIRST_LOOK)
        return []

    def next_deadline(self) -> float:
        return min(self._due.values(), default=math.inf)

    def step(self, running: Sequence[Rank]) -> list[Warned]:
        warnings, now = [], clock()
        for rank, due in list(self._due.items()):
            world = self._worlds.by_ticket.get(rank.key[0])
            if rank.status or (world and world.joined):
                del self._due[rank]
            elif due <= now:
                self._due[rank] = now + min(max(_FIRST_LOOK, (now - rank.began) / 2), _LONGEST_GAP)
                if has_loaded(self._driver.processes([rank], running)[rank], _LIBRARY):
                    del self._due[rank]
                    warnings.append(_warn(rank, NEVER_JOINED if rank.start.mpi else FORGOT_MPI))
        return warnings


def _warn(rank: Rank, text: str) -> Warned:
    rank.warning = text
    return Warned(rank.key[0], text)


def _names_mpi(argv: Sequence[bytes], program: bytes) -> bool:
    words = [word for argument in argv[1:16] for word in argument[:4096].split()]
    return _any_uses_mpi([program, *words[:32]], scripts=2)


def _any_uses_mpi(words: Sequence[bytes], scripts: int) -> bool:
    """Say whether any word names an MPI program, following shell scripts to a depth of `scripts`."""
    if any(word.partition(b".")[0].rstrip(b";") == b"mpi4py" for word in words):
        return True
    for path in words:
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(path)
            if stat.S_ISREG(found.st_mode) and (found.st_mode & 0o111 or path.endswith((b".py", b".sh"))):
                start = read_start(path, 2**18)
                if (_LIBRARY if start.startswith(b"\x7fELF") else _IMPORT).search(start):
                    return True
                if scripts and (path.endswith(b".sh") or _SHELL.match(start)):
                    named = list(dict.fromkeys(_PATH.findall(_COMMENT.sub(b"", start))))
                    if _any_uses_mpi(named[:32], scripts - 1):
                        return True
    return False
