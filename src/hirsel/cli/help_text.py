"""This module lays out help, and says which command does what another tool's does."""

from __future__ import annotations

import click

_SECTIONS = {
    "Everyday options": "gpu cpus mem time name ranks array grid retries",
    "Which cards and nodes": "gpu_model isolated device_policy on exclude reservation",
    "Sweeps": "each_row each_line max_parallel",
    "Several ranks": "nodes each_node share_cards mpi own_dvm launcher",
    "When it starts": "after after_any begin priority preemptible",
    "Its code and environment": "snapshot cwd env clean_env image mount port",
    "Stops and recovery": "grace signal requeue_at_limit no_requeue checkpoint_dir resume_from stall_after",
    "Output and notifications": "output error notify notify_on",
}
_REST = "This command"

_OTHER_NAMES = {
    "stop halt": "`hirsel cancel` stops a job, and `hirsel down` stops the pool",
    "kill abort": "`hirsel cancel` ends a job, and `hirsel signal` sends it a signal",
    "ls ps list queue q qstat": "`hirsel jobs` lists the jobs, and `hirsel status` the cards",
    "rm remove delete del qdel": "`hirsel cancel` ends a job, and `hirsel prune` deletes one that has ended",
    "start": "`hirsel submit` starts a job, and `hirsel up` starts the pool",
    "restart rerun": "`hirsel retry` runs a job again",
    "pause suspend": "`hirsel hold` keeps a job from starting",
    "shutdown quit exit": "`hirsel down` stops the pool",
    "tail cat output": "`hirsel logs` prints a job's output",
    "info describe inspect": "`hirsel show` describes a job, and `hirsel status` the pool",
    "gpus nodes cards": "`hirsel status` lists the nodes and their cards",
    "version": "`hirsel --version` prints the version",
}


def command_meant_by(word: str) -> str | None:
    """Say which of Hirsel's commands does what `word` does in other tools."""
    from hirsel.slurm_commands import COMMANDS

    if word in COMMANDS:
        return f"`hirsel slurm {word}` is Slurm's {word} on the pool"
    return next((advice for words, advice in _OTHER_NAMES.items() if word.lower() in words.split()), None)


def write_options_by_topic(ctx: click.Context, formatter: click.HelpFormatter) -> None:
    options = [each for each in ctx.command.get_params(ctx) if isinstance(each, click.Option)]
    records = {each.name: record for each in options if (record := each.get_help_record(ctx))}
    sections = {
        title: [records.pop(name) for name in names.split() if name in records]
        for title, names in _SECTIONS.items()
    }
    for title, rows in (sections | {_REST: list(records.values())}).items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)


@click.command()
@click.argument("names", nargs=-1, metavar="[COMMAND]...")
@click.pass_context
def help(ctx: click.Context, names: tuple[str, ...]) -> None:
    """Show the help of Hirsel, or of one command."""
    ctx = ctx.find_root()
    for name in names:
        inner = ctx.command.get_command(ctx, name) if isinstance(ctx.command, click.Group) else None
        if inner is None:
            ctx.fail(f"{ctx.command_path} has no command {name!r}")
        ctx = click.Context(inner, ctx, name)
    click.echo(ctx.get_help())
