"""These commands start and stop this machine's part of a pool."""

from __future__ import annotations

import contextlib
import glob
import os
from collections import Counter
from typing import Any

import click

from hirsel.cli.card_warnings import warn_of_card_choice
from hirsel.cli.options import given, node_options, reporting, the_pool
from hirsel.cli.printing import say, show_json
from hirsel.client.http import ask
from hirsel.client.launch import await_exit, daemon_command, is_running, launch, own_endpoint
from hirsel.client.line import LONG_POLL
from hirsel.client.pool import InnerPool
from hirsel.dashboard.launch import stop as stop_dashboard
from hirsel.dashboard.paths import Place
from hirsel.home.files import lock_holder, read_json, write_json
from hirsel.home.layout import Home
from hirsel.home.prepare import make_folders, node_id
from hirsel.home.records import is_elsewhere, saved_flags
from hirsel.model.errors import BadRequest, Conflict, Denied, HirselError
from hirsel.model.text import counted, printable
from hirsel.model.units import format_cpus
from hirsel.slurm.allocation import Allocation
from hirsel.slurm.record import is_slurms, may_still_run


def own_home(pool: InnerPool) -> Home:
    if pool.location.home is None:
        if not pool.location.named:
            raise Denied("only root starts and stops a shared pool; for one of your own, set HIRSEL_HOME")
        raise BadRequest(f"{pool.location.socket} is not a pool's home; name a folder, or set HIRSEL_HOME")
    return pool.location.home


def node_flags(options: dict[str, Any]) -> dict[str, Any]:
    flags = given(options)
    if "config" in flags:
        flags["config"] = os.path.abspath(flags["config"])
        if os.path.exists(flags["config"]) and not os.path.isfile(flags["config"]):
            raise BadRequest(
                f"--config {flags['config']} must be a plain file, which a restart can read again"
            )
    return flags


def bring_up(pool: InnerPool, flags: dict[str, Any], foreground: bool, as_json: bool, **choices: Any) -> None:
    home = own_home(pool)
    request = {"flags": flags, "foreground": foreground, **choices}
    if foreground:
        command = daemon_command(home, request)
        os.execv(command[0], command)
    started = launch(home, request)
    running = saved_flags(home)
    if other := [f"--{name}" for name, value in flags.items() if running.get(name) != value]:
        raise Conflict(
            f"Hirsel already runs in {home.path}, and was not started with this {' or '.join(other)}\n"
            "Stop it first: `hirsel down --keep-jobs` leaves its jobs running."
        )
    if choices.get("shared") not in (None, os.path.exists(home.shared_mark)):
        raise Conflict(f"Hirsel already runs in {home.path}; stop it first, with `hirsel down --keep-jobs`")
    status = pool.status()
    own = [node for node in status["nodes"] if node["id"] == node_id(home) or status["allocation"]]
    if as_json:
        show_json(status)
    else:
        _announce(home, status, own, started)
    warn_of_card_choice(pool.line, [node["name"] for node in own])


def _announce(home: Home, status: dict[str, Any], nodes: list[dict[str, Any]], started: bool) -> None:
    for node in nodes:
        models = Counter("simulated " * card["simulated"] + card["model"] for card in node["gpus"])
        cards = ", ".join(f"{count} x {model}" for model, count in models.items()) or "no GPU"
        cpus = format_cpus(round(node["cpus"] * 1000))
        say(f"node {node['name']} is {'up' if started else 'already up'}, with {cpus} and {cards}")
    if os.path.exists(home.shared_mark):
        say("the pool is shared: every user of its machines can submit jobs, which run as that user")
    if status["controller"]["address"] and not os.path.exists(home.membership) and not status["allocation"]:
        say(f"the pool listens on {status['controller']['address']}; `hirsel invite` lets a machine join")


@click.command()
@node_options
@click.option("--listen", metavar="HOST:PORT", help="Let other machines join, as in 0.0.0.0:7711.")
@click.option(
    "--take-over", is_flag=True, help="Use a home whose controller was on a machine that is now off."
)
@click.option("--until-idle", is_flag=True, help="Wait until nothing more can start, and then bring it down.")
@click.option(
    "--slurm/--no-slurm",
    default=None,
    help="Outside an allocation, set the home aside for one; or inside one, use only this machine.",
)
@click.option(
    "--shared/--private", default=None, help="As root, serve every user of its machines; or no longer."
)
@reporting
def up(
    shared: bool | None,
    foreground: bool,
    take_over: bool,
    until_idle: bool,
    slurm: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Start the pool, or this joined node.

    It returns once the devices have been probed. After a crash or `down --keep-jobs`, the options that
    were last given still hold. Inside a Slurm allocation, it starts an agent on every node.
    """
    pool = the_pool()
    if options["listen"] and os.path.exists(own_home(pool).membership):
        raise Conflict("this machine has joined a pool, so it cannot hold another; see `hirsel leave`")
    if until_idle and os.path.exists(own_home(pool).membership):
        raise Conflict("--until-idle brings the whole pool down, so use it on the controller's machine")
    if slurm and Allocation.here() is None:
        _set_aside_for_slurm(own_home(pool))
        return
    flags = node_flags(options)
    bring_up(
        pool,
        flags,
        foreground and not until_idle,
        as_json and not until_idle,
        take_over=take_over,
        slurm=slurm,
        shared=shared,
    )
    if until_idle:
        _run_until_idle(pool, as_json)


def _set_aside_for_slurm(home: Home) -> None:
    make_folders(home)
    if not is_slurms(record := read_json(home.controller_record) or {}):
        if os.path.exists(home.membership) or record.get("state", "down") != "down":
            raise Conflict(f"another pool has {home.path}; stop it with `hirsel down`, or set HIRSEL_HOME")
        write_json(home.controller_record, {"state": "down", "slurm": {}})
    say(
        f"jobs submitted to {home.path} now wait for `hirsel up` in an allocation, with HIRSEL_HOME set to it"
    )


def _run_until_idle(pool: InnerPool, as_json: bool) -> None:
    while True:
        if (left := pool.line.persist("POST", "/v1/idle", {"wait": LONG_POLL}))["idle"]:
            with contextlib.suppress(Conflict):  # a job has come meanwhile
                bring_down(pool, {})
                break
    if as_json:
        show_json({key: value for key, value in left.items() if key != "idle"})
    elif not left["unfinished"]:
        say("the pool is down; no job remains")
    else:
        lines = [
            f"job {job['id']} ({printable(job['name'])}): {job['reason']}" for job in left["unfinished_jobs"]
        ]
        more = [f"and {more:,} more"] if (more := left["unfinished"] - len(lines)) else []
        remain = f"{counted(left['unfinished'], 'job')} with {counted(left['unfinished_tasks'], 'task')}"
        say("\n".join([f"the pool is down; still queued for the next `hirsel up`: {remain}", *lines, *more]))


def bring_down(pool: InnerPool, request: dict[str, Any]) -> dict[str, Any] | None:
    """Stop this machine's daemon, and return its answer, or `None` if nothing was running."""
    home = own_home(pool)
    if not is_running(home):
        locks = [home.keeper_lock, *glob.glob(glob.escape(home.user_locks) + "/*")]
        if not any(map(lock_holder, locks)) or request.get("keep_jobs"):
            record = read_json(home.controller_record) or {}
            elsewhere = is_elsewhere(home, record) and record["state"] == "running"
            if elsewhere and is_slurms(record):
                return pool.request("POST", "/v1/down", request, None) if may_still_run(record) else None
            if elsewhere and not os.path.exists(home.membership):
                raise Conflict(f"the pool runs on {record['host']}; bring it down there")
            return None
        launch(home, {"patient": True})  # jobs may have outlived it, and only it can account for them
    answer: dict[str, Any] = ask(own_endpoint(home), "POST", "/v1/down", request, None)
    await_exit(home, answer["pid"])
    return answer


def _bring_down_somehow(pool: InnerPool, request: dict[str, Any]) -> dict[str, Any] | None:
    """Fall back on the home's processes, where its store or its locks have failed."""
    home, answer, failure = own_home(pool), None, None
    try:
        if (answer := bring_down(pool, request)) is not None and not request["force"]:
            return answer
    except HirselError as error:
        if not request["force"] or (isinstance(error, BadRequest) and not isinstance(error, Conflict)):
            raise
        failure = error
    from hirsel.cli.stranded import bring_down_stranded

    of_stranded = bring_down_stranded(home, request)
    answer = answer or of_stranded
    if failure and answer is None and isinstance(failure, Conflict):
        raise failure
    if failure and not isinstance(failure, Conflict):
        say(f"{failure}\nRanks on other machines are ended by `hirsel down --force` on each.")
    return answer


@click.command()
@click.option("--force", is_flag=True, help="End the running jobs.")
@click.option(
    "--grace", metavar="DURATION", help="With --force, the time until SIGKILL, in place of each job's own."
)
@click.option(
    "--keep-jobs", is_flag=True, help="Leave jobs running, as for an upgrade; `hirsel up` adopts them."
)
@reporting
def down(as_json: bool, **request: Any) -> None:
    """Stop the pool, or only this joined node.

    Queued jobs stay queued. With jobs running it refuses, unless told what to do with them.
    """
    if request["force"] and request["keep_jobs"]:
        raise click.UsageError("--force ends running jobs and --keep-jobs leaves them; choose one")
    answer = _bring_down_somehow(pool := the_pool(), request)
    if not request["keep_jobs"]:
        stop_dashboard(Place(pool.location))
    if as_json:
        show_json(answer or {})
    elif answer is None:
        say("nothing was running")
    elif "ended" in answer:
        say(f"this machine is down; ended {counted(answer['ended'], 'process tree')} without the controller")
    else:
        notes = [
            f"{counted(len(answer[key]), 'job')} {key}"
            for key in ("cancelled", "requeued")
            if answer.get(key)
        ]
        if answer.get("unfinished"):
            notes.append(f"{counted(answer['unfinished'], 'unfinished job')} kept for `hirsel up`")
        say("; ".join(["the pool is down" if "unfinished" in answer else "this node is down", *notes]))
