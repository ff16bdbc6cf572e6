"""These checks need no GPU: a job, a gang, a cancellation and a checkpoint."""

from __future__ import annotations

import contextlib

import psutil

from hirsel.selftest.results import CheckFailed, CheckSkipped
from hirsel.selftest.session import Session, program
from hirsel.selftest.verdicts import judge_resume
from hirsel.selftest.waiting import polls

_EXIT_TIMEOUT = 5.0


def check_job(session: Session) -> bool:
    """Run a job, and say whether that worked. Every other check depends on it."""
    with session.check("job") as check:
        job = session.submit(check, program("basic", "hello"))
        seen = job.report("hello")
        if (seen["job"], seen["node"]) != (job.id, session.target.node):
            raise CheckFailed(f"job {job.id} was told that it is job {seen['job']} on node {seen['node']}")
        job.succeeded()
        check.text = "a job started, and its output and exit status came back"
    return check.text is not None


def check_gang(session: Session) -> None:
    with session.check("gang") as check:
        job = session.submit(check, program("basic", "gang"), ranks=2)
        met = sorted((seen["rank"], seen["peer"]) for seen in job.reports("met", 2))
        if met != [(0, 1), (1, 0)]:
            raise CheckFailed(f"two ranks should have met each other, but the pairs that met were {met}")
        job.succeeded()
        check.text = "two ranks started together and met at MASTER_ADDR"


def check_cancel(session: Session) -> None:
    with session.check("cancel") as check:
        job = session.submit(check, program("basic", "family"))
        try:
            processes = [psutil.Process(pid) for pid in job.report("family")["pids"]]
        except psutil.Error:
            raise CheckSkipped("the job's processes cannot be seen from here") from None
        job.cancel()
        if (view := job.ended())["state"] != "cancelled":
            raise CheckFailed(f"the job was cancelled, but it {view['state']}: {view['reason']}")
        for _ in polls(_EXIT_TIMEOUT):
            if not (left := list(filter(_is_alive, processes))):
                check.text = "a cancelled job ended, and so did its child process"
                return
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        raise CheckFailed(f"the process {left[0].pid} outlived its cancelled job")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_checkpoint(session: Session) -> None:
    with session.check("checkpoint") as check:
        job = session.submit(check, program("basic", "checkpoint"), retries=1)
        text = judge_resume(job.report("saved"), job.report("resumed"))
        job.succeeded()
        check.text = text
