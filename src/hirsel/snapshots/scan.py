"""This module lists what belongs in a snapshot of a project, and refuses one that is too large."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable

from hirsel.home.git_head import commit_of, common_folder, git_folder
from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.text import printable, readable
from hirsel.model.units import format_size
from hirsel.snapshots.git_status import Index
from hirsel.snapshots.ignore import GIT_FILE, OWN_FILE, Patterns, Rules, read_patterns

NEVER_KEPT = frozenset((b".git", b"__pycache__"))
"""These are neither stored nor linked to the original."""
_EXCLUDES_FILE = re.compile(rb'(?im)^\s*excludesfile\s*=\s*"?([^"\r\n#;]*[^"\s#;])')
_ADVICE = "name what the job does not need in .gitignore or .hirselignore, one pattern to a line"
_ADVICE_ON_IGNORED = (
    "each ignored path in a folder that is kept counts, so name the whole folder in .hirselignore"
)


class Scan:
    """A scan holds a project's paths, relative to its top. A folder comes before those within it."""

    def __init__(self, top: bytes, tracked: Iterable[bytes], spared: Iterable[bytes]) -> None:
        """`spared` are Hirsel's own folders, which are left out if they lie in the project."""
        self.top = top
        self.folders: dict[bytes, os.stat_result] = {}
        self.files: dict[bytes, os.stat_result] = {}
        """These include symbolic links."""
        self.ignored: list[bytes] = []
        self.settings: dict[bytes, os.stat_result | None] = {}
        """These are the other paths on which the result depends, each as it was before it was read."""
        self._tracked, self._with_tracked = set[bytes](), set[bytes]()
        self._track(tracked)
        self._spared = {os.path.relpath(os.path.realpath(path), top) for path in spared}
        try:
            self._note(top)
            self._walk(b"", Rules(self._users_patterns(top, b"")), only_tracked=False)
        except OSError as error:
            raise unreadable(os.fsencode(error.filename or top), error) from None
        if (size := sum(found.st_size for found in self.files.values())) > limits.MAX_SNAPSHOT_BYTES:
            largest = _largest({path: found.st_size for path, found in self.files.items()})
            raise BadRequest(
                f"a snapshot of {_shown(top)} would have {format_size(size)}, and the limit is "
                f"{format_size(limits.MAX_SNAPSHOT_BYTES)}; its largest paths are "
                f"{', '.join(f'{path} ({format_size(size)})' for path, size in largest)}; {_ADVICE}"
            )

    def _track(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            self._tracked.add(path)
            while (path := path.rpartition(b"/")[0]) and path not in self._with_tracked:
                self._with_tracked.add(path)

    def _note(self, path: bytes) -> bytes:
        self.settings[path] = None
        with contextlib.suppress(OSError):
            self.settings[path] = os.stat(path)
        return path

    def _users_patterns(self, top: bytes, prefix: bytes) -> tuple[Patterns, ...]:
        """Return what git also ignores in a work tree, by its `info/exclude` and by the user's own file."""
        if not os.path.exists(top + b"/.git"):
            return ()
        common = common_folder(git_folder(top))
        configs = os.path.expanduser(os.environb.get(b"XDG_CONFIG_HOME") or b"~/.config")
        own = configs + b"/git/ignore"
        for config in (configs + b"/git/config", os.path.expanduser(b"~/.gitconfig"), common + b"/config"):
            with contextlib.suppress(OSError), open(self._note(config), "rb") as file:
                for named in _EXCLUDES_FILE.findall(file.read(limits.MAX_CONFIG_BYTES)):
                    own = os.path.join(top, os.path.expanduser(named))
        files = common + b"/info/exclude", own
        return tuple(patterns for path in files for patterns in read_patterns(self._note(path), prefix))

    def _enter_repository(self, prefix: bytes, rules: Rules) -> Rules:
        """Return the rules for a submodule or other inner repository, where only its own git has a say."""
        top = os.path.join(self.top, prefix[:-1])
        self._note(git_folder(top) + b"/index")
        self._track(prefix + path for path in Index(top, commit_of(top)).paths)
        return Rules(self._users_patterns(top, prefix), rules.own)

    def _walk(self, prefix: bytes, rules: Rules, only_tracked: bool) -> None:
        folder = os.path.join(self.top, prefix)
        if prefix.count(b"/") >= limits.MAX_SNAPSHOT_DEPTH:
            raise BadRequest(
                f"{_shown(folder)} lies over {limits.MAX_SNAPSHOT_DEPTH} folders deep; {_ADVICE}"
            )
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        if prefix and b".git" in entries:
            rules, only_tracked = self._enter_repository(prefix, rules), False
        if patterns := [self._note(folder + name) for name in (GIT_FILE, OWN_FILE) if name in entries]:
            rules = rules.within(os.path.dirname(patterns[0]), prefix)
        for name in sorted(entries.keys() - NEVER_KEPT):
            entry, path = entries[name], prefix + name
            is_folder = entry.is_dir(follow_symlinks=False)
            tracked = path in self._tracked or path in self._with_tracked
            if path in self._spared:
                continue
            if (only_tracked and not tracked) or rules.ignores(path, name, is_folder, tracked):
                self.ignored.append(path)
            else:
                with contextlib.suppress(FileNotFoundError):  # it was deleted a moment ago
                    found = entry.stat(follow_symlinks=False)
                    if is_folder:
                        self.folders[path] = found
                        self._walk(path + b"/", rules, only_tracked or rules.ignores(path, name, True))
                    elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                        self.files[path] = found
            if len(self.files) + len(self.folders) + len(self.ignored) > limits.MAX_SNAPSHOT_PATHS:
                fullest = _largest(dict.fromkeys([*self.files, *self.folders, *self.ignored], 1))
                advice = _ADVICE_ON_IGNORED if len(self.ignored) > len(self.files) else _ADVICE
                raise BadRequest(
                    f"a snapshot of {_shown(self.top)} would pass the limit of "
                    f"{limits.MAX_SNAPSHOT_PATHS:,} paths; the fullest so far are "
                    f"{', '.join(f'{path} ({count:,})' for path, count in fullest)}; {advice}"
                )


def unreadable(path: bytes, error: OSError) -> BadRequest:
    return BadRequest(f"--snapshot cannot read {_shown(path)}: {error.strerror}; {_ADVICE}")


def _shown(path: bytes) -> str:
    return printable(readable(path))


def _largest(amounts: dict[bytes, int]) -> list[tuple[str, int]]:
    """Return the five largest paths at the top. One that is nearly all a single path within is named so."""
    totals = Counter[bytes]()
    for path, amount in amounts.items():
        totals[path] += amount
        while path := path.rpartition(b"/")[0]:
            totals[path + b"/"] += amount
    ordered, largest = totals.most_common(), []
    for top, total in [each for each in ordered if b"/" not in each[0][:-1]][:5]:
        within = (x for x in ordered if top.endswith(b"/") and x[0].startswith(top) and x[1] >= total * 0.9)
        path, amount = max(within, key=lambda each: len(each[0]), default=(top, total))
        largest.append((_shown(path), amount))
    return largest
