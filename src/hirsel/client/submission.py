"""This module turns a caller's arguments into the JSON of a submission."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from hirsel.config.defaults import with_defaults
from hirsel.home.git_head import commit_of
from hirsel.home.rlimits import own_soft_limits
from hirsel.model.errors import BadRequest

Word = str | bytes | os.PathLike[str] | int | float


def submission(
    command: Iterable[Word],
    cwd: Word | None,
    env: Mapping[Any, Any] | None,
    options: Mapping[str, Any],
    chosen_env: Mapping[Any, Any] | None = None,
    extra_env: object = None,
) -> dict[str, Any]:
    """Return the body of the request that submits a job.

    `env` is the submitter's environment, which `clean_env` drops. `chosen_env` is sent in its place.
    `extra_env` outranks both, and the config's variables.
    """
    if isinstance(command, str | bytes) or not isinstance(command, Iterable):
        raise BadRequest('the command must be a list of words, as in ["python", "train.py"]')
    words, table = [_text(word) for word in command], {}
    if options.get("each_row") is not None or isinstance(options.get("grid"), Mapping):
        from hirsel.client.sweeps import grid_words, table_of

        if (each_row := options.get("each_row")) is not None:
            table["rows"] = table_of(each_row, words, _text)
        grid = grid_words(options["grid"], _text) if isinstance(options.get("grid"), Mapping) else None
        options = {**options, "each_row": None, "grid": grid or options.get("grid")}
    given = _with_begin(with_defaults(plain_options(options)))
    named = given.pop("cwd", None)
    cwd = cwd or (named and os.path.expanduser(named))
    lines = given.pop("each_line", None)
    if isinstance(lines, str):
        from hirsel.config.files import read_lines

        lines = read_lines(lines)
    try:
        folder = os.path.abspath(_expanded(os.fsdecode(_bytes(cwd)), "")) if cwd else os.getcwd()
    except FileNotFoundError:
        raise BadRequest("the current folder no longer exists") from None
    for name in ("output", "error", "checkpoint_dir"):
        if isinstance(given.get(name), str):
            given[name] = _expanded(given[name], folder)
    if "image" in given or "mount" in given:
        from hirsel.client import containers

        given = containers.with_paths(given, folder)
        env = containers.inherited(_own_environment() if env is None else _texts(env), given)
    variables = _environment(env, given.pop("env", None), chosen_env, given.get("clean_env") is True)
    return {
        "command": words,
        "cwd": _text(folder),
        "env": variables if extra_env is None else variables | _added(extra_env),
        "commit": commit_of(os.fsencode(folder)) or (None if os.path.isdir(folder) else ""),
        "umask": _umask(),
        "limits": own_soft_limits(),
        "niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "options": given,
        "lines": None if lines is None else [_text(line) for line in lines],
        **table,
        "token": f"{time.time_ns() >> 20:x}{os.urandom(12).hex()}",  # in order, for the store's index
    }


def submitters_environment() -> dict[bytes, bytes]:
    """Return the environment as the user gave it, without the LC_CTYPE that Python adds in the C locale."""
    env = dict(os.environb)
    if b"LC_CTYPE" in env:
        with open("/proc/self/environ", "rb") as file:
            original = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        del env[b"LC_CTYPE"]
        env |= {name: value for name, value in original.items() if name == b"LC_CTYPE"}
    return {name: value for name, value in env.items() if name}


def _environment(
    env: Mapping[Any, Any] | None, added: object, chosen: Mapping[Any, Any] | None, clean: bool
) -> dict[str, str]:
    """Return the variables to send. With `clean`, those of the submitter stay behind."""
    variables = {} if clean or chosen is not None else _own_environment() if env is None else _texts(env)
    if added is not None:
        variables |= _added(added)
    return variables | _texts(chosen) if chosen else variables


def _added(variables: object) -> dict[str, str]:
    """Parse a mapping, or words such as `--env` takes."""
    from hirsel.model.jobs.code import parse_variables

    return _texts(variables if isinstance(variables, Mapping) else parse_variables(variables))


def _texts(variables: Mapping[Any, Any]) -> dict[str, str]:
    return {_text(name): _text(value) for name, value in variables.items()}


def _own_environment() -> dict[str, str]:
    """Return the environment from a cache, as decoding it each time would be half of a submission's cost."""
    return dict(_decoded(tuple(getattr(os.environb, "_data", os.environb).items())))


@lru_cache(maxsize=1)
def _decoded(variables: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    return {
        name.decode("utf-8", "surrogateescape"): value.decode("utf-8", "surrogateescape")
        for name, value in variables
    }


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = _with_begin({name: value for name, value in options.items() if value is not None})
    if isinstance(array := given.get("array"), Iterable) and not isinstance(array, str):
        if isinstance(array, range) and array and array.step > 0:
            given["array"] = f"{array[0]}-{array[-1]}:{array.step}"
        else:
            given["array"] = ",".join(map(str, array))
    return {name: _plain(value) for name, value in given.items()}


def _expanded(path: str, folder: str) -> str:
    """Expand a leading `~`, unless `folder` has a folder of that very name, with an earlier job's files."""
    if not path.startswith("~") or os.path.isdir(os.path.join(folder, path.partition("/")[0])):
        return path
    return os.path.expanduser(path)


def _with_begin(options: dict[str, Any]) -> dict[str, Any]:
    """Read `begin` here, since it is in the caller's time zone."""
    if "begin" not in options:
        return options
    from hirsel.model.times import for_the_pool

    return options | {"begin": for_the_pool(options["begin"], None, ("--begin", ""))[0]}


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | os.PathLike):
        return _text(value)
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    if hasattr(value, "id"):  # a job
        return value.id
    if isinstance(value, Mapping) and "id" in value:  # a reservation
        return value["id"]
    return [_plain(item) for item in value] if isinstance(value, Iterable) else str(value)


def _bytes(word: Word) -> bytes:
    if word is None:
        raise BadRequest("None cannot be an argument or a variable's value")
    try:
        return os.fsencode(word if isinstance(word, str | bytes | os.PathLike) else str(word))
    except UnicodeEncodeError:
        raise BadRequest(f"{ascii(word)[:80]} cannot be written in this locale's encoding") from None


def _text(word: Word) -> str:
    return _bytes(word).decode("utf-8", "surrogateescape")


def _umask() -> int:
    """Read the umask from /proc, since `os.umask` reads it only by changing it for every thread."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        found = re.search(rb"\nUmask:\s*([0-7]+)", file.read(1024))
    if found:
        return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask
