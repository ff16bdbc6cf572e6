"""This module reads a work tree's commit from git's own files.

Running git would cost more than a short task does, and would obey the repository's config.
"""

from __future__ import annotations

import os
from functools import lru_cache

_LONGEST_LINE = 4096
_LONGEST_PACKED_REFS = 64 * 2**20


def is_commit(value: object) -> bool:
    return isinstance(value, str) and len(value) in (40, 64) and not value.strip("0123456789abcdef")


def work_tree(folder: bytes) -> bytes | None:
    """Return the top of the work tree that holds `folder`, which is an absolute path."""
    folder = folder.rstrip(b"/")
    while True:
        if os.access(folder + b"/.git", os.F_OK) and _read(git_folder(folder) + b"/HEAD"):
            return folder or b"/"
        if b"/" not in folder:
            return None
        folder = folder.rpartition(b"/")[0]


def git_folder(top: bytes) -> bytes:
    """Return where git keeps a work tree's HEAD. That of a linked work tree or a submodule is elsewhere."""
    link = _read(top + b"/.git")
    return os.path.join(top, link[8:]) if link.startswith(b"gitdir: ") else top + b"/.git"


def common_folder(git: bytes) -> bytes:
    """Return the folder with the branches and objects, which linked work trees share."""
    return os.path.join(git, _read(git + b"/commondir"))


def commit_of(folder: bytes) -> str | None:
    """Return the commit that is checked out around `folder`, if there is one and it can be read."""
    if (top := work_tree(folder)) is None:
        return None
    git = git_folder(top)
    value = _read(git + b"/HEAD")
    for _ in range(5):  # git follows symbolic refs as far
        if not value.startswith(b"ref: refs/"):
            break
        name, common = value[5:], common_folder(git)
        value = _read(common + b"/" + name) or _packed(common, name)
    commit = value.decode("latin-1")
    return commit if is_commit(commit) else None


def _packed(common: bytes, name: bytes) -> bytes:
    """Look a branch up among the packed refs, which may take megabytes, once for each state of their file."""
    try:
        found = os.stat(path := common + b"/packed-refs")
    except (OSError, ValueError):
        return b""
    return _look_up(path, name, (found.st_ino, found.st_ctime_ns, found.st_size))


@lru_cache(maxsize=64)
def _look_up(path: bytes, name: bytes, state: tuple[int, int, int]) -> bytes:
    refs = _read(path, _LONGEST_PACKED_REFS) + b"\n"
    end = refs.find(b" %s\n" % name)
    return refs[refs.rfind(b"\n", 0, end) + 1 : end] if end > 0 else b""


def _read(path: bytes, most: int = _LONGEST_LINE) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError):
        return b""
    try:
        size = most if most == _LONGEST_LINE else min(most, os.fstat(descriptor).st_size)
        return os.read(descriptor, size).strip()
    except OSError:
        return b""
    finally:
        os.close(descriptor)
