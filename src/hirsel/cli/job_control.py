"""These commands cancel, signal, retry, update, hold and resume jobs."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import click

from hirsel.cli.job_names import UNFINISHED, expand_range, find_job
from hirsel.cli.options import JobCommand, changeable_options, given, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_outcome
from hirsel.client.jobs import Job, JobInfo
from hirsel.home.files import write_all
from hirsel.model.errors import BadRequest, Denied
from hirsel.model.text import counted, first_of, printable, quoted

_ids = click.argument("ids", nargs=-1, required=True, metavar="ID...")


def _expanded(words: Iterable[str], states: tuple[str, ...] = UNFINISHED, order: int = 1) -> list[str]:
    """Replace each range with its ids. An `order` of -1 puts the newest first, so that none starts."""
    pool, ids = the_pool(), []
    for word in words:
        if not (found := expand_range(pool, word, states)):
            say(f"nothing in {word} is {' or '.join(states)}")
        ids += found[::order]
    return ids


def _for_each(ids: Iterable[str], act: Callable[[Job], JobInfo], as_json: bool) -> int:
    """Act on each job. One wrong id does not keep the others from being done."""
    pool, done, status = the_pool(), [], 0
    for id in ids:
        try:
            done.append(act(find_job(pool, id, only=True)))
        except BadRequest as error:
            say(str(error))
            status = error.exit_status
    if as_json:
        show_json(done)
    return status


@click.command()
@click.argument("ids", nargs=-1, metavar="ID...")
@click.option("--all", "everything", is_flag=True, help="All your jobs, or for an administrator everyone's.")
@click.option("--user", "users", metavar="USER", multiple=True, help="All the jobs of this user.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before --all takes other users' jobs.")
@click.option("--grace", metavar="DURATION", help="The time until SIGKILL, in place of the job's own.")
@reporting
def cancel(
    ids: tuple[str, ...],
    everything: bool,
    users: tuple[str, ...],
    yes: bool,
    grace: str | None,
    as_json: bool,
) -> int:
    """Cancel jobs or tasks.

    An ID may also be a job's name, `last`, or a range such as 3-7 or 12.0-9. Every process of a running
    job gets SIGTERM, and SIGKILL after its grace time. Where one has a Checkpointer, its helpers get
    SIGTERM only once it has saved.
    """
    if bool(ids) == (everything or bool(users)):
        raise click.UsageError("name the jobs to cancel, or pass --all or --user")
    if ids:
        names = _expanded(ids, order=-1)
    elif (found := _unfinished(users, ask=not (users or yes) and os.isatty(0))) is not None:
        names = found
    else:
        say("nothing was cancelled")
        return 1

    def act(job: Job) -> JobInfo:
        after = job.cancel(grace)
        if after.state in ("succeeded", "failed") and "tasks" not in after:
            say(f"job {job.id} had already {after.state}")
        return after

    return _for_each(names, act, as_json)


def _unfinished(users: tuple[str, ...], ask: bool) -> list[str] | None:
    """Return the ids of the jobs of these users, or of all that the caller may cancel, unless they say no."""
    pool = the_pool()
    me = pool.request("GET", "/v1/me")
    if not me["admin"] and set(users) - {me["user"]}:
        raise Denied(f"only the pool's administrators may cancel others' jobs, and {me['user']} is not one")
    wanted = users if users or me["admin"] else (me["user"],)
    jobs = [job for job in pool.jobs() if not wanted or job["user"] in wanted]
    counts = Counter(job["user"] for job in jobs)
    for user in users:
        if not counts[user]:
            say(f"{quoted(user)} has no job that is queued or running")
    if ask and counts.keys() - {me["user"]}:
        whose = first_of([f"{count:,} of {user}" for user, count in counts.most_common()])
        write_all(2, f"hirsel: cancel {counted(len(jobs), 'job')} ({printable(whose)})? [y/N] ".encode())
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return None
    # The newest first, so that none starts on the resources that another frees.
    return [job.id for job in reversed(jobs)]


@click.command()
@click.argument("id")
@click.argument("name", metavar="SIGNAL")
@reporting
def signal(id: str, name: str, as_json: bool) -> None:
    """Send a signal to a running job or task.

    SIGNAL is a name such as USR1, or a number. It goes to the first process of each rank, so a shell
    wrapper must pass it on, or start the program with exec.
    """
    after = find_job(the_pool(), id, only=True).signal(name)
    show_outcome(as_json, after, f"signalled {counted(after.signalled, 'rank')} of job {after.id}")


@click.command()
@_ids
@click.option("--failed", is_flag=True, help="Only the tasks that failed.")
@click.option("--cancelled", is_flag=True, help="Only the tasks that were cancelled.")
@reporting
def retry(ids: tuple[str, ...], failed: bool, cancelled: bool, as_json: bool) -> int:
    """Run jobs again, under the same ids.

    A range such as 3-7 means those in it that failed or were cancelled.
    """

    def act(job: Job) -> JobInfo:
        after = job.retry(failed=failed, cancelled=cancelled)
        what = f"{counted(after.retried, 'task')} of job" if "tasks" in after else "job"
        say(f"queued {what} {job.id} again" if after.retried else f"job {job.id} has nothing to run again")
        return after

    return _for_each(_expanded(ids, ("failed", "cancelled")), act, as_json)


@click.command(cls=JobCommand)
@_ids
@changeable_options
@reporting
def update(ids: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Change a job's limits, priority or needs.

    A new time limit or grace time applies at once; new needs apply from the next attempt.
    """
    return _for_each(_expanded(ids), lambda job: job.update(**given(options)), as_json)


@click.command()
@_ids
@reporting
def hold(ids: tuple[str, ...], as_json: bool) -> int:
    """Keep jobs or tasks from starting. What already runs goes on."""
    return _for_each(_expanded(ids, order=-1), Job.hold, as_json)


@click.command()
@click.argument("ids", nargs=-1, metavar="ID...")
@click.option("--restored", is_flag=True, help="Every job that is held because the store was restored.")
@reporting
def resume(ids: tuple[str, ...], restored: bool, as_json: bool) -> int:
    """Let held jobs start."""
    if bool(ids) == restored:
        raise click.UsageError("name the jobs to resume, or give --restored")
    if restored:
        answer = the_pool().request("POST", "/v1/restored/resume")
        show_outcome(as_json, answer, f"resumed {counted(len(answer['resumed']), 'job')}")
        return 0
    return _for_each(_expanded(ids), Job.resume, as_json)
