"""`sbatch` submits a script, with the flags of its `#SBATCH` lines."""

from __future__ import annotations

import os
import sys
from typing import Any

from hirsel.client.line import Line
from hirsel.model.errors import BadRequest
from hirsel.model.limits import MAX_SCRIPT_BYTES
from hirsel.model.text import counted, quoted
from hirsel.slurm_commands import connection
from hirsel.slurm_commands.arrays import read_array
from hirsel.slurm_commands.directives import checked_script, note_late_directive, read_directives
from hirsel.slurm_commands.errors import SlurmError, UsageError, note, say
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.job_flags import JOB_FLAGS, Options, from_variables, merged, usage
from hirsel.slurm_commands.job_request import Request, job_request, submit

_OWN = """
    a|array= e|error= export= export-file= get-user-env=? h|help ignore-pbs i|input= kill-on-invalid-dep=
    no-requeue open-mode= o|output= parsable propagate=? requeue test-only usage W|wait wrap=
"""
FLAGS = Flags(f"{JOB_FLAGS} {_OWN} batch=")
_FAILED = "Batch job submission failed"


def main(argv: list[str]) -> int:
    typed, words = FLAGS.parse(argv, interspersed=False)
    variables = from_variables("SBATCH_", FLAGS)
    early = dict([*variables, *typed])
    if "help" in early or "usage" in early:
        print(usage("sbatch [FLAGS] [SCRIPT [ARGUMENTS]]", _OWN))
        return 0
    name, path, script = _read_script(words, early)
    directives = [] if "wrap" in early else read_directives(script, FLAGS)
    if "ignore-pbs" not in early | dict(directives) and ("\n#PBS" in script or "\n#BSUB" in script):
        from hirsel.slurm_commands.other_directives import read_other_directives

        directives = read_other_directives(script) + directives
    if "wrap" in dict(directives):
        raise SlurmError("--wrap cannot be in an #SBATCH line")
    note_late_directive(script)
    options, line = merged(directives, variables, typed), connection.line()
    shown = (early.get("wrap") or path or name)[:1000]  # the script's copy is run in place of this word
    request = job_request(line, "sbatch", options, name, [shown, *words[1:]])
    _add_batch_flags(request.body, options, script, path)
    if "verbose" in options:
        say(_in_words(request))
    if "test-only" in options:
        return _test(request)
    id = submit(line, request.body, _FAILED)
    if "parsable" in options or "quiet" not in options:
        print(id if "parsable" in options else f"Submitted batch job {id}", flush=True)
    return _await_status(line, id) if "wait" in options else 0


def _read_script(words: list[str], options: Options) -> tuple[str, str | None, str]:
    """Return the job's default name, the script's absolute path if it has one, and its text."""
    if words[:1] == [":"]:
        raise SlurmError("heterogeneous jobs (:) are not supported: submit each part as a job of its own")
    if "wrap" in options:
        if words:
            raise SlurmError("Script arguments not permitted with --wrap option")
        return "wrap", None, f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{options['wrap']}\n"
    if not words:
        return "sbatch", None, checked_script(sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1))
    places = [words[0], *(os.path.join(folder, words[0]) for folder in os.get_exec_path())]
    path = words[0] if "/" in words[0] else next(filter(os.path.isfile, places), words[0])
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise SlurmError(f"Unable to open file {words[0]}: {error.strerror}") from None
    return os.path.basename(path), os.path.abspath(path), checked_script(data)


def _add_batch_flags(body: dict[str, Any], options: Options, script: str, path: str | None) -> None:
    """Add what `sbatch` has and the commands that only allocate do not."""
    batch, job, annotations = body["batch"], body["options"], body["annotations"]
    batch["variables"]["ENVIRONMENT"] = "BATCH"
    if "batch" in options:
        raise SlurmError("--batch is not supported: the script runs on the first node; see --constraint")
    if (options.get("kill-on-invalid-dep") or "yes").lower() != "yes":
        note("--kill-on-invalid-dep is ignored: a job whose dependency can never be met is cancelled")
    if array := options.get("array"):
        try:
            job["array"], variables = read_array(array)
        except BadRequest as error:
            raise SlurmError(f"{_FAILED}: Invalid job array specification: {error}") from None
        batch["variables"] |= variables
    if "no-requeue" in options:
        job["no_requeue"] = True
    if mode := options.get("open-mode"):
        if mode[0].lower() not in "at":
            raise UsageError(f"Invalid --open-mode specification {quoted(mode)}; write append or truncate")
        batch["open_mode"] = "append" if mode[0].lower() == "a" else "truncate"
    if limits := options.get("propagate"):
        body["limits"] = _propagated(body["limits"], limits.lower().split(","))
    files = {"output": "slurm-%A_%a.out" if array else "slurm-%j.out"}
    for stream in ("output", "error", "input"):
        if pattern := options.get(stream):
            files[stream] = os.devnull if pattern.lower() == "none" else pattern
    if files.get("input") == os.devnull:
        del files["input"]
    batch |= files | {"script": script}
    annotations |= {f"slurm.{stream}": os.path.join(body["cwd"], name) for stream, name in files.items()}
    annotations |= {"slurm.script": path} if path else {}


def _propagated(limits: dict[str, Any], names: list[str]) -> dict[str, Any]:
    if unknown := set(names) - {"all", "none", "memlock", "rss", *limits}:
        raise SlurmError(f"Invalid --propagate specification {quoted(min(unknown).upper())}")
    return {name: value for name, value in limits.items() if name in names or "all" in names}


def _in_words(request: Request) -> str:
    nodes, tasks, cpus, megabytes, gpus, by_task = request.layout
    each = [
        counted(cpus, "CPU"),
        *[f"{megabytes} MB"] * bool(megabytes),
        *[counted(gpus, "GPU")] * bool(gpus),
    ]
    where, unit = f" on {counted(nodes, 'node')}" * bool(nodes), "task" if by_task else "node"
    return f"{counted(tasks or nodes, 'task')}{where}, each {unit} with {', '.join(each)}"


def _test(request: Request) -> int:
    from hirsel.model.jobs.submission import parse_submission

    parse_submission(request.body)
    if not request.choice.has_room(request.layout, request.kind):
        raise SlurmError(f"Requested node configuration is not available: {_in_words(request)}")
    say(f"the pool has room for {_in_words(request)}; nothing was submitted")
    return 0


def _await_status(line: Line, id: str) -> int:
    """Wait for the job, and return its script's status, or the highest of an array's. A stopped one has 1."""
    *_, last = line.progress([id])
    if not last["unsuccessful"]:
        return 0
    failed = line.pages(f"/v1/jobs/{id}/tasks", {"state": "failed"})
    if own := [int(task["exit_code"]) for task in failed if "exited with status" in (task["reason"] or "")]:
        return max(own)
    say(f"job {id} did not succeed: {last['unsuccessful_jobs'][0]['reason']}")
    return 1
