"""This module turns a cluster's options into the submission that each of its workers is made from."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from hirsel.client.submission import submission
from hirsel.dask.contact import VARIABLE, Contact
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import OPTIONS, check_names
from hirsel.model.jobs.submission import parse_submission
from hirsel.model.units import parse_integer

_NOT_FOR_WORKERS = {
    "each worker is a job of one process": ("ranks", "nodes", "each_node", "mpi", "own_dvm", "launcher"),
    "each worker is a job of its own": ("array", "each_line", "each_row", "grid", "max_parallel"),
    "a worker that ends is replaced, and its calls run again": ("retries", "stall_after", "resume_from"),
}
_NO_DEFAULTS = (("notify", "notify_on"), ("port",), ("stall_after",))
"""The config's defaults for these are meant for a user's own programs, and not for each passing worker."""
MOST_THREADS = 4096


def check_options(options: Mapping[str, Any], keywords: tuple[str, ...]) -> None:
    """Refuse what a worker cannot take. A misspelt name may be meant as one of the caller's `keywords`."""
    given = {name: value for name, value in options.items() if value is not None}
    for why, names in _NOT_FOR_WORKERS.items():
        if refused := given.keys() & names:
            raise BadRequest(f"{min(refused)}= cannot be given to Dask's workers: {why}")
    unfit = {name for names in _NOT_FOR_WORKERS.values() for name in names}
    fit = (name for name in OPTIONS if name not in unfit)
    check_names(given, (*keywords, *fit, "cwd", "env", "extra_env"))


class Template:
    """A template holds the caller's Python, folder and environment as they were when the cluster was made."""

    def __init__(
        self, options: Mapping[str, Any], threads: int | None, python: str | os.PathLike[str] | None
    ) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        cwd, env, added = (given.pop(name, None) for name in ("cwd", "env", "extra_env"))
        chosen = {"name": "dask-worker"} | given | {"ranks": 1, "retries": 0}
        self._body = submission(["python"], cwd, None, chosen, env, added)
        options = self._body["options"]
        for names in _NO_DEFAULTS:
            for name in names if given.keys().isdisjoint(names) else ():
                options.pop(name, None)
        needs = parse_submission(self._body).spec.needs
        self.gpu = options.get("gpu")
        self._memory_bytes = needs.memory_bytes
        # Two calls at once would each expect the whole of the worker's share.
        usual = 1 if needs.gpu else max(1, needs.millicpus // 1000)
        self._threads = usual if threads is None else parse_integer(threads, "threads", 1, MOST_THREADS)
        self._python = os.fspath(python or ("python" if needs.container else sys.executable))
        self._path = _import_path(self._body["cwd"], bool(options.get("snapshot")), python or needs.container)

    def set_contact(self, addresses: list[str], certificate: str, key: str) -> None:
        contact = Contact(addresses, certificate, key, self._path, self._threads, self._memory_bytes)
        self._body["env"] = self._body["env"] | {VARIABLE: contact.as_text()}

    def keep_snapshot(self, job: Mapping[str, Any]) -> None:
        """Have later workers run the code that this one has, however the project changes meanwhile."""
        if job.get("snapshot") and "snapshot" not in self._body:
            self._body["snapshot"] = job["snapshot"] | {"dirty": job["dirty"]}

    def for_worker(self, name: str) -> dict[str, Any]:
        command = [self._python, "-P", "-m", "hirsel.dask.worker", name]
        return self._body | {"command": command, "tied": True, "token": os.urandom(16).hex()}


def _import_path(cwd: str, in_snapshot: bool, other_python: object) -> list[str]:
    """Return where a worker looks for modules. Another Python keeps its own library and packages."""
    path = [os.path.abspath(entry) for entry in sys.path]
    own = [entry for entry in path if not _is_installed(entry)]
    copied = [os.path.relpath(entry, cwd) for entry in own] if in_snapshot else []
    return copied + (own if other_python else path)


def _is_installed(entry: str) -> bool:
    """Say whether a folder holds this Python's library or packages, and not a project under its prefix."""
    library = os.path.join(sys.base_prefix, sys.platlibdir, "python")
    return entry.startswith(library) or not {"site-packages", "dist-packages"}.isdisjoint(entry.split(os.sep))
