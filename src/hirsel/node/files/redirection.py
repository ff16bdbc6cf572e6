"""This module points a job's command at its tree, wherever it names the original project."""

from __future__ import annotations

import ast
import contextlib
import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec.structs import replace

from hirsel.model.jobs.spec import Command
from hirsel.model.text import printable, readable

_MAPPING = re.compile(rb"(?m)^MAPPING\b[^=\n]*= *(\{.*\})$")
_IGNORES_PYTHONPATH = re.compile(rb"-[bBdOqsSuvP]*[IE][a-zA-Z]*")


class Redirection:
    """This maps the paths of the original project to those of a job's tree."""

    def __init__(self, origin: bytes, tree: bytes) -> None:
        self._origin, self._tree = origin, tree

    def _in_project(self, path: bytes) -> bytes | None:
        """Return a path relative to the project, however the project's own folder is spelled."""
        if not path.startswith(b"/"):
            return None
        for spelling in (os.path.normpath(path), os.path.realpath(path)):
            if (inner := os.path.relpath(spelling, self._origin)).split(b"/")[0] != b"..":
                return inner
        return None

    def moved(self, path: bytes) -> bytes | None:
        """Return the tree's own copy of a path. An ignored path has none."""
        if (inner := self._in_project(path)) is None:
            return None
        copy = os.path.normpath(os.path.join(self._tree, inner))
        within = (os.path.realpath(copy) + b"/").startswith(self._tree + b"/")
        return copy if within and os.path.exists(copy) else None

    def apply(self, command: Command) -> tuple[Command, list[str]]:
        """Return the command as it is to run, and warnings of what would still import from the original."""
        cwd = os.path.normpath(os.path.join(self._tree, os.path.relpath(command.cwd, self._origin)))
        files = ((word, self.moved(word) if len(word) < 4096 else None) for word in command.argv)
        argv = tuple(copy if copy and os.path.isfile(copy) else word for word, copy in files)
        env = command.env | {b"PWD": cwd}
        for name in env.keys() & {b"PATH", b"PYTHONPATH"}:
            env[name] = b":".join(self.moved(each) or each for each in env[name].split(b":"))
        imports, warnings = list[bytes](), list[str]()
        deaf = any(map(_IGNORES_PYTHONPATH.fullmatch, argv[1:3])) and b"python" in os.path.basename(argv[0])
        for site in _site_folders(argv[0], cwd, env, self._tree):
            imports += (found := [copy for path in _import_roots(site) if (copy := self.moved(path))])
            for package, project in _editable_projects(site):
                copy = self.moved(project)
                if copy and (deaf or not any((x + b"/").startswith(copy + b"/") for x in found)):
                    warnings.append(
                        f"{package} is installed with `pip install -e` and may be imported from "
                        f"{printable(readable(project))}, not from the snapshot: "
                        + (
                            "Python's -I and -E ignore PYTHONPATH"
                            if deaf
                            else "name its folder in PYTHONPATH"
                        )
                    )
        if imports:
            env[b"PYTHONPATH"] = b":".join(dict.fromkeys(filter(None, [env.get(b"PYTHONPATH"), *imports])))
        if container := command.container:
            mounts = (replace(x, source=self.moved(x.source) or x.source) for x in container.mounts)
            container = replace(container, mounts=tuple(mounts))
        command = replace(command, argv=argv, cwd=cwd, env=env, container=container)
        return command, list(dict.fromkeys(warnings))


def _site_folders(program: bytes, cwd: bytes, env: dict[bytes, bytes], tree: bytes) -> list[bytes]:
    """List where the Pythons that the job is likely to run have their packages."""
    path = os.fsdecode(env.get(b"PATH", b""))
    programs = [shutil.which(name, path=path) for name in (b"python", b"python3")]
    programs.append(os.path.join(cwd, program) if b"/" in program else shutil.which(program, path=path))
    prefixes = [os.path.dirname(os.path.dirname(each)) for each in programs if each]
    prefixes += [
        env.get(b"VIRTUAL_ENV", b""),
        env.get(b"CONDA_PREFIX", b""),
        env.get(b"HOME", b"") + b"/.local",
    ]
    for folder in (cwd, tree):
        prefixes += [
            os.path.dirname(x) for name in (b"*", b".*") for x in _glob(folder, name + b"/pyvenv.cfg")
        ]
    prefixes += [b"/usr/local"] * (b"/usr" in prefixes)
    sites = (site for prefix in prefixes if prefix for site in _glob(prefix, b"lib/python*/*-packages"))
    return list(dict.fromkeys(map(os.path.realpath, sites)))


def _import_roots(site: bytes) -> Iterator[bytes]:
    """Yield the folders that `.pth` files and setuptools' finders have Python import from."""
    for path in _glob(site, b"*.pth"):
        yield from (line.strip() for line in _content(path).splitlines() if line.startswith(b"/"))
    for path in _glob(site, b"__editable__*finder.py"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            for mapping in _MAPPING.findall(_content(path)):
                places = {
                    os.fsencode(x): os.fsencode(y) for x, y in ast.literal_eval(mapping.decode()).items()
                }
                tails = {place: b"/" + name.replace(b".", b"/") for name, place in places.items()}
                if all(place.endswith(tail) for place, tail in tails.items()):
                    yield from (place.removesuffix(tail) for place, tail in tails.items())


def _editable_projects(site: bytes) -> Iterator[tuple[str, bytes]]:
    for path in _glob(site, b"*.dist-info/direct_url.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if (record := json.loads(_content(path)))["dir_info"]["editable"]:
                name = readable(os.path.basename(os.path.dirname(path)).partition(b"-")[0])
                yield printable(name), unquote_to_bytes(urlsplit(record["url"]).path)


def _glob(folder: bytes, pattern: bytes) -> list[bytes]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))


def _content(path: bytes) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(2**20)
    return b""
