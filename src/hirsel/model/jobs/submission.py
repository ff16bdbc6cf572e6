"""This module checks the JSON that a client submits, and splits it into spec, command and lines.

Arguments, variables and paths may hold bytes that are not UTF-8. In JSON each such byte is a lone
surrogate from U+DC80 to U+DCFF, as Python writes it.
"""

from __future__ import annotations

import posixpath
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from hirsel.model import limits
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.jobs.code import parse_commit
from hirsel.model.jobs.containers import parse_container
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.jobs.notify import parse_urls
from hirsel.model.jobs.options import PATH_OPTIONS, build_spec, check_names
from hirsel.model.jobs.rlimits import parse_limits
from hirsel.model.jobs.spec import Command, JobSpec, KeeperNeed, Snapshot
from hirsel.model.revisions import SWEEP_REVISION
from hirsel.model.text import quoted, readable
from hirsel.model.times import with_begin_parsed
from hirsel.model.units import format_size, parse_integer

if TYPE_CHECKING:
    from hirsel.model.jobs.sweeps import ParsedSweep

_COMMAND_FIELDS = ("command", "cwd", "env", "umask", "limits", "niceness", "commit", "snapshot")
_FIELDS: tuple[str, ...] = (*_COMMAND_FIELDS, "options", "lines", "attached", "stdin", "token")
_FIELDS += ("tied", "terminal", "annotations", "held", "rows", "batch")
_PATTERN_FIELDS = ("{job}", "{id}", "{index}", "{name}", "{rank}", "{attempt}", "{node}")


class Submission(NamedTuple):
    """A submission is a checked request for one job, split into the parts that are stored apart."""

    spec: JobSpec
    command: Command
    lines: list[bytes] | None
    token: str | None
    """The client chooses this, so that sending a request twice makes one job."""
    resume_from: Ref | None = None
    held: bool = False
    warnings: tuple[str, ...] = ()


def parse_submission(body: dict[str, Any], now: float | None = None) -> Submission:
    check_names(body, _FIELDS)
    options = _typed(body, "options", dict, {})
    argv, env = parse_program(body)
    cwd = _bytes(body.get("cwd"), "the working directory")
    if not cwd.startswith(b"/"):
        raise BadRequest(f"the working directory {quoted(readable(cwd))} must be an absolute path")
    lines = None if body.get("lines") is None else _lines(_typed(body, "lines", list, []))
    spec = build_spec(
        with_begin_parsed(options, now), _default_name(argv), None if lines is None else len(lines)
    )
    swept = _sweep(body, spec) if options.get("grid") is not None or body.get("rows") is not None else None
    fields = (*_PATTERN_FIELDS, *(f"{{{name}}}" for name in swept.sweep.names)) if swept else _PATTERN_FIELDS
    output, error, checkpoint_dir = (_path(options.get(name), name, cwd, fields) for name in PATH_OPTIONS)
    command = Command(
        argv=argv,
        cwd=cwd,
        env=dict(env),
        umask=parse_integer(body.get("umask", 0o022), "umask", 0, 0o777),
        limits=parse_limits(_typed(body, "limits", dict, {})),
        niceness=parse_integer(body["niceness"], "niceness", -20, 19) if "niceness" in body else None,
        output=output,
        error=error,
        checkpoint_dir=checkpoint_dir,
        each_line=lines is not None,
        sweep=swept.sweep if swept else None,
        container=parse_container(options, cwd),
        terminal=parse_terminal(body.get("terminal")),
        notify=parse_urls(options["notify"], "--notify") if spec.notify_on else (),
        commit=parse_commit(body.get("commit", "")),
        snapshot=_snapshot(_typed(body, "snapshot", dict, {}), cwd) if "snapshot" in body else None,
        clean_env=bool(options.get("clean_env")),
    )
    warnings: tuple[str, ...] = ()
    if swept:
        need = KeeperNeed("--grid" if swept.sweep.axes else "--each-row", SWEEP_REVISION)
        spec = replace(spec, array=[(0, swept.tasks, 1)], needs=replace(spec.needs, keeper=need))
        lines, warnings = swept.rows, swept.check(command, spec, _PATTERN_FIELDS)
    if spec.port and spec.array is not None and spec.max_parallel != 1:
        raise BadRequest(f"tasks that run at once cannot all have port {spec.port}; give --port no number")
    stdin, attached, tied = (_typed(body, name, bool, False) for name in ("stdin", "attached", "tied"))
    spec = replace(spec, attached=attached, stdin=stdin and spec.array is None, tied=tied)
    if "annotations" in body:
        spec = replace(spec, annotations=parse_annotations(_typed(body, "annotations", dict, {})))
    if "batch" in body:
        from hirsel.model.batch.submission import with_batch

        spec, command = with_batch(spec, command, _batch_fields(_typed(body, "batch", dict, {})))
    token = _typed(body, "token", str, "")
    if not re.fullmatch(r"[-\w]{0,128}", token, re.ASCII):
        raise BadRequest("token must be at most 128 letters, digits and dashes")
    if (earlier := options.get("resume_from")) is not None and checkpoint_dir is not None:
        raise BadRequest("--resume-from and --checkpoint-dir both name the job's folder; choose one")
    resume_from = None if earlier is None else parse_ref(earlier)
    held = _typed(body, "held", bool, False)
    return Submission(spec, command, lines, token or None, resume_from, held, warnings)


def _sweep(body: dict[str, Any], spec: JobSpec) -> ParsedSweep:
    from hirsel.model.jobs.sweeps import parse_sweep

    grid, rows = body.get("options", {}).get("grid"), body.get("rows")
    if spec.array is not None:
        raise BadRequest(
            f"{'--each-row' if grid is None else '--grid'} makes an array itself, so it takes neither "
            "--array nor --each-line\n--grid seed=0-4 repeats each task, and --max-parallel N does as %N."
        )
    if rows is not None and not (isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        raise BadRequest("rows must be a list of lists of text, of which the first is the header")
    words = [] if grid is None else grid if isinstance(grid, list | tuple) and grid else [grid]
    table = rows and [[_bytes(cell, "a value of --each-row") for cell in row] for row in rows]
    return parse_sweep([_bytes(word, "--grid") for word in words], table)


def _batch_fields(given: dict[str, Any]) -> dict[str, Any]:
    texts = ("script", "output", "error", "input")
    fields = given | {name: _bytes(given[name], name) for name in texts if given.get(name) is not None}
    return fields | {"variables": _environment(tuple(_typed(given, "variables", dict, {}).items()))}


def parse_annotations(given: dict[str, Any]) -> dict[str, str]:
    texts = {
        readable(_bytes(key, "an annotation's key")): readable(_bytes(value, f"the annotation {quoted(key)}"))
        for key, value in given.items()
    }
    if (length := sum(map(len, (*texts, *texts.values())))) > limits.MAX_ANNOTATIONS_LENGTH:
        raise BadRequest(
            f"the annotations have {length:,} characters; the limit is {limits.MAX_ANNOTATIONS_LENGTH:,}"
        )
    return texts


def parse_program(body: dict[str, Any]) -> tuple[tuple[bytes, ...], dict[bytes, bytes]]:
    """Return the `command` and the `env` of a request."""
    argv = tuple(_bytes(word, "an argument") for word in _typed(body, "command", list, []))
    if not argv or not argv[0]:
        raise BadRequest("there is no command to run")
    env = parse_variables(body)
    _check_size(argv, env)
    return argv, env


def parse_variables(body: dict[str, Any]) -> dict[bytes, bytes]:
    variables = tuple(_typed(body, "env", dict, {}).items())
    try:
        return _cached_environment(variables)
    except TypeError:  # a list or a table among them, which is refused by name
        return _environment(variables)


def parse_path(value: object, what: str) -> bytes | None:
    return None if value is None else _bytes(value, what)


def _snapshot(fields: dict[str, Any], cwd: bytes) -> Snapshot:
    check_names(fields, ("id", "root", "dirty"))
    id, root = _typed(fields, "id", str, None), _bytes(fields.get("root"), "the snapshot's root")
    if not re.fullmatch("[0-9a-f]{32}", id):
        raise BadRequest(f"{quoted(id)} is not the id of a snapshot")
    if not root.startswith(b"/") or posixpath.relpath(cwd, root).split(b"/")[0] == b"..":
        raise BadRequest(
            f"the working directory must be within the snapshot's root, {quoted(readable(root))}"
        )
    return Snapshot(id, root, None if fields.get("dirty") is None else _typed(fields, "dirty", bool, None))


def _environment(variables: tuple[tuple[str, object], ...]) -> dict[bytes, bytes]:
    env = {
        _bytes(name, "a variable's name"): _bytes(value, f"the variable {quoted(name)}")
        for name, value in variables
    }
    env.pop(b"HIRSEL_TOKEN", None)  # the store must never hold one
    for name in env:
        if not name or b"=" in name:
            raise BadRequest(f"{quoted(readable(name))} cannot be a variable's name")
    _check_size((), env)
    return env


_cached_environment = lru_cache(maxsize=2)(_environment)
"""The jobs of a sweep have one environment, and checking it is most of the work."""


def _check_size(argv: tuple[bytes, ...], env: dict[bytes, bytes]) -> None:
    if (size := sum(map(len, (*argv, *env, *env.values())))) > limits.MAX_COMMAND_BYTES:
        raise BadRequest(
            f"the command and its environment take {format_size(size)}; "
            f"the limit is {format_size(limits.MAX_COMMAND_BYTES)}"
        )


def parse_terminal(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise BadRequest(f"a terminal's size is its rows and its columns, not {quoted(value)}")
    return parse_integer(value[0], "rows", 1, 2**15), parse_integer(value[1], "columns", 1, 2**15)


def _typed(body: dict[str, Any], field: str, kind: type, default: Any) -> Any:
    value = body.get(field, default)
    if not isinstance(value, kind):
        raise BadRequest(f"{field} must be a {kind.__name__}, not {quoted(value)}")
    return value


def _bytes(value: object, what: str) -> bytes:
    if not isinstance(value, str):
        raise BadRequest(f"{what} must be text, not {quoted(value)}")
    if "\0" in value:
        raise BadRequest(f"{what} holds a NUL character, which no program can be given: {quoted(value)}")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise BadRequest(f"{what} is not valid Unicode: {quoted(value)}") from None


def _lines(texts: list[Any]) -> list[bytes]:
    lines = [_bytes(text, "a line of --each-line") for text in texts]
    if lines and len(longest := max(lines, key=len)) > limits.MAX_LINE_BYTES:
        raise BadRequest(
            f"line {lines.index(longest) + 1} of --each-line has {len(longest):,} bytes; "
            f"the limit is {limits.MAX_LINE_BYTES:,}"
        )
    return lines


def _path(value: object, option: str, cwd: bytes, fields: tuple[str, ...]) -> bytes | None:
    if value is None:
        return None
    flag = "--" + option.replace("_", "-")
    path = _bytes(value, flag)
    if not 0 < len(path) < 4096:
        raise BadRequest(f"{flag} must be a path of 1 to 4,095 bytes")
    if option != "checkpoint_dir":
        for field in re.findall(r"\{\w*\}", str(value)):
            if field not in fields:
                raise BadRequest(f"{flag} has an unknown field {field}{did_you_mean(field, fields)}")
        return path
    return posixpath.join(cwd, path)


def _default_name(argv: tuple[bytes, ...]) -> str:
    """Use the script's name rather than its interpreter's, so that a list of jobs is not all `python`."""
    name = posixpath.basename(argv[0]) or argv[0]
    if re.fullmatch(rb"python[0-9.]*|bash|sh|julia|Rscript", name):
        rest = [word for word in argv[1:4] if word not in (b"-u", b"-m")]
        if rest and not rest[0].startswith(b"-"):
            name = posixpath.basename(rest[0]) or name
    return readable(name)
