"""These commands submit jobs, and stream their output."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import click

from hirsel.cli.attach import Attachment
from hirsel.cli.log_output import JsonTranscript, Transcript
from hirsel.cli.options import JobCommand, given, job_options, pool_option, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines
from hirsel.cli.stdin import has_input
from hirsel.client.line import Line
from hirsel.client.pool import InnerPool
from hirsel.client.submission import submission, submitters_environment

OPTIONS_END_AT_COMMAND = {"allow_interspersed_args": False}
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "python", "python3")
_FIELDS = "{job}, {index}, {name} or {node}"
_HEADER_BYTES = 2**14
_rank_option = click.option("--rank", type=click.IntRange(0), help="Only this rank's output, with no prefix.")
_tail_option = click.option(
    "--tail", type=click.IntRange(0), metavar="N", help="Begin N lines before the end."
)


def _warn_of_directives(command: tuple[str, ...], folder: str) -> None:
    """Warn if the command is a batch script, or a shell that is given one."""
    shell = os.path.basename(command[0]) in _SHELLS
    script = next((word for word in command[shell:] if not word.startswith("-")), "")
    if os.path.isfile(path := os.path.join(folder, script)):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            head = b"\n" + file.read(_HEADER_BYTES)
            if b"\n#SBATCH" in head and b"\0" not in head:
                say(
                    f"warning: {script} has #SBATCH lines, which this command does not read; "
                    f"`hirsel slurm sbatch {script}` does"
                )


def _warn_of_patterns(options: dict[str, Any]) -> None:
    for name in ("output", "error"):
        if options[name] and (found := re.search(r"%[0-9]*[jJAaxN]", options[name])):
            say(f"warning: {found[0]} in --{name} is Slurm's and stays as it is; write {_FIELDS}")


def _new_job(pool: InnerPool, command: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Return the request that submits the job, and warn of whatever in it only Slurm would understand."""
    typed = given(options)
    if typed.keys() & {"after", "after_any", "resume_from"}:
        from hirsel.cli.job_names import with_job_ids

        typed = with_job_ids(pool, typed)
    body = submission(command, None, submitters_environment(), typed)
    _warn_of_directives(command, body["cwd"])
    _warn_of_patterns(options)
    return body


def reach(line: Line, body: dict[str, Any]) -> None:
    starts = False

    def check() -> None:
        from hirsel.model.jobs.submission import parse_submission

        nonlocal starts
        parse_submission(body)
        starts = True

    line.reach(start=True, before_starting=check)  # a mistyped option is no reason to start a pool
    if starts:
        from hirsel.cli.card_warnings import warn_of_card_choice

        warn_of_card_choice(line)


@click.command(cls=JobCommand, context_settings=OPTIONS_END_AT_COMMAND)
@job_options
@click.option("--no-stdin", is_flag=True, help="Leave standard input unread.")
@click.option("--tied", is_flag=True, help="Cancel the job if this command ends, however it does.")
@click.option("-q", "--quiet", is_flag=True, help="Say nothing but warnings, unless the job fails.")
@_rank_option
@pool_option
def run(
    command: tuple[str, ...], no_stdin: bool, tied: bool, quiet: bool, rank: int | None, **options: Any
) -> int:
    """Run a job and stream its output.

    It waits for room, and exits with the job's own status. Ctrl-C cancels the job, and a second Ctrl-C
    kills it. A hang-up only detaches. A pool is started if none runs.
    """
    pool = the_pool()
    body = _new_job(pool, command, options)
    is_array = body["lines"] is not None or "rows" in body or body["options"].keys() & {"array", "grid"}
    feeds = not no_stdin and not is_array and has_input()
    reach(pool.line, body)
    attachment = Attachment(pool.line, Transcript(rank, narrate=not quiet, warn=True), owns=True)
    id, warnings = pool.line.submit(body | {"attached": True, "stdin": feeds, "tied": tied})
    for warning in warnings:
        say(f"warning: {warning}")
    status = attachment.follow(pool.job(id), feeds, tied, rank=rank)
    if body["options"].get("snapshot") and not quiet:
        say(f"`hirsel fetch {id}` copies any files that it wrote in its snapshot")
    return status


@click.command(cls=JobCommand, context_settings=OPTIONS_END_AT_COMMAND)
@job_options
@reporting
def submit(command: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Queue a job and print its id.

    Once the id is printed, the job is on disk. A pool is started if none runs.
    """
    pool = the_pool()
    body = _new_job(pool, command, options)
    reach(pool.line, body)
    id, warnings = pool.line.submit(body)
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        show_json(pool.job(id).show())
    else:
        show_lines([id])


@click.command()
@click.argument("id")
@_rank_option
@_tail_option
@pool_option
def attach(id: str, rank: int | None, tail: int | None) -> int:
    """Stream a job's output again, and exit with its status.

    ID may also be the job's name, or `last`. Ctrl-C only detaches; `hirsel cancel` ends the job.
    """
    from hirsel.cli.job_names import find_job

    pool = the_pool()
    attachment = Attachment(pool.line, Transcript(rank, narrate=True), owns=False)
    return attachment.follow(find_job(pool, id), False, rank=rank, tail=tail, latest=True)


@click.command()
@click.argument("id")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@_rank_option
@_tail_option
@click.option("--attempt", type=click.IntRange(1), help="Only this attempt. [default: all, in order]")
@click.option("-t", "--timestamps", is_flag=True, help="Put its time before each line.")
@reporting
def logs(id: str, follow: bool, as_json: bool, **choices: Any) -> int:
    """Print a job's output.

    ID may also be the job's name, or `last`. Its standard output goes to standard output, and its
    standard error to standard error.
    """
    from hirsel.cli.job_names import find_job
    from hirsel.client.timestamps import Timestamps

    times = Timestamps()
    transcript = JsonTranscript() if as_json else Transcript(choices["rank"], headings=True, warn=True)
    for answer in find_job(the_pool(), id).output(follow=follow, **choices):
        transcript.add(times.stamp(answer) if choices["timestamps"] else answer)
    if times.unknown:
        say("no time was kept for the lines that begin with -")
    return 125 if transcript.incomplete else 0
