"""This module checks the JSON that a client submits, and splits it into spec, command and lines."""

from __future__ import annotations

import posixpath
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from hirsel.model import limits
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.jobs.code import parse_commit
from hirsel.model.jobs.containers import parse_container
from hirsel.model.jobs.job_ids import Ref, parse_ref
from hirsel.model.jobs.notify import parse_urls
from hirsel.model.jobs.options import PATH_OPTIONS, build_spec, check_names
from hirsel.model.jobs.request_fields import (
    parse_bytes,
    parse_environment,
    parse_program,
    parse_terminal,
    typed_field,
)
from hirsel.model.jobs.rlimits import parse_limits
from hirsel.model.jobs.spec import Command, JobSpec, Snapshot, needing_keeper
from hirsel.model.revisions import SWEEP_REVISION
from hirsel.model.text import quoted, readable
from hirsel.model.times import with_begin_parsed
from hirsel.model.units import parse_integer

if TYPE_CHECKING:
    from hirsel.model.jobs.sweeps import ParsedSweep

_COMMAND_FIELDS = ("command", "cwd", "env", "umask", "limits", "niceness", "commit", "snapshot")
_JOB_FIELDS = ("options", "lines", "attached", "stdin", "token", "tied", "terminal", "annotations", "held")
_FIELDS = (*_COMMAND_FIELDS, *_JOB_FIELDS, "rows", "batch")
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
    options = typed_field(body, "options", dict, {})
    argv, env = parse_program(body)
    cwd = parse_bytes(body.get("cwd"), "the working directory")
    if not cwd.startswith(b"/"):
        raise BadRequest(f"the working directory {quoted(readable(cwd))} must be an absolute path")
    lines = None if body.get("lines") is None else _lines(typed_field(body, "lines", list, []))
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
        limits=parse_limits(typed_field(body, "limits", dict, {})),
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
        snapshot=_snapshot(typed_field(body, "snapshot", dict, {}), cwd) if "snapshot" in body else None,
        clean_env=bool(options.get("clean_env")),
    )
    warnings: tuple[str, ...] = ()
    if swept:
        option = "--grid" if swept.sweep.axes else "--each-row"
        spec = needing_keeper(replace(spec, array=[(0, swept.tasks, 1)]), option, SWEEP_REVISION)
        lines, warnings = swept.rows, swept.check(command, spec, _PATTERN_FIELDS)
    if spec.port and spec.array is not None and spec.max_parallel != 1:
        raise BadRequest(f"tasks that run at once cannot all have port {spec.port}; give --port no number")
    stdin, attached, tied = (typed_field(body, name, bool, False) for name in ("stdin", "attached", "tied"))
    spec = replace(spec, attached=attached, stdin=stdin and spec.array is None, tied=tied)
    if "annotations" in body:
        spec = replace(spec, annotations=parse_annotations(typed_field(body, "annotations", dict, {})))
    if "batch" in body:
        from hirsel.model.batch.submission import with_batch

        spec, command = with_batch(spec, command, _batch_fields(typed_field(body, "batch", dict, {})))
    token = typed_field(body, "token", str, "")
    if not re.fullmatch(r"[-\w]{0,128}", token, re.ASCII):
        raise BadRequest("token must be at most 128 letters, digits and dashes")
    if (earlier := options.get("resume_from")) is not None and checkpoint_dir is not None:
        raise BadRequest("--resume-from and --checkpoint-dir both name the job's folder; choose one")
    resume_from = None if earlier is None else parse_ref(earlier)
    held = typed_field(body, "held", bool, False)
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
    table = rows and [[parse_bytes(cell, "a value of --each-row") for cell in row] for row in rows]
    return parse_sweep([parse_bytes(word, "--grid") for word in words], table)


def _batch_fields(given: dict[str, Any]) -> dict[str, Any]:
    texts = ("script", "output", "error", "input")
    fields = given | {name: parse_bytes(given[name], name) for name in texts if given.get(name) is not None}
    return fields | {"variables": parse_environment(tuple(typed_field(given, "variables", dict, {}).items()))}


def parse_annotations(given: dict[str, Any]) -> dict[str, str]:
    texts = {
        readable(parse_bytes(key, "an annotation's key")): readable(
            parse_bytes(value, f"the annotation {quoted(key)}")
        )
        for key, value in given.items()
    }
    if (length := sum(map(len, (*texts, *texts.values())))) > limits.MAX_ANNOTATIONS_LENGTH:
        raise BadRequest(
            f"the annotations have {length:,} characters; the limit is {limits.MAX_ANNOTATIONS_LENGTH:,}"
        )
    return texts


def _snapshot(fields: dict[str, Any], cwd: bytes) -> Snapshot:
    check_names(fields, ("id", "root", "dirty"))
    id, root = typed_field(fields, "id", str, None), parse_bytes(fields.get("root"), "the snapshot's root")
    if not re.fullmatch("[0-9a-f]{32}", id):
        raise BadRequest(f"{quoted(id)} is not the id of a snapshot")
    if not root.startswith(b"/") or posixpath.relpath(cwd, root).split(b"/")[0] == b"..":
        raise BadRequest(
            f"the working directory must be within the snapshot's root, {quoted(readable(root))}"
        )
    return Snapshot(
        id, root, None if fields.get("dirty") is None else typed_field(fields, "dirty", bool, None)
    )


def _lines(texts: list[Any]) -> list[bytes]:
    lines = [parse_bytes(text, "a line of --each-line") for text in texts]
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
    path = parse_bytes(value, flag)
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
