"""These commands install Slurm's commands, or run one without that."""

from __future__ import annotations

import os
import shlex
import shutil

import click

from hirsel.cli.printing import say, show_json, show_lines
from hirsel.slurm_commands import COMMANDS

_SUMMARIES = {
    "sbatch": "Submit a batch script.",
    "srun": "Start tasks in a job, or as a new one.",
    "salloc": "Hold nodes while a command or a shell runs here.",
    "squeue": "List the jobs that wait or run.",
    "sacct": "List jobs and steps, also those that have ended.",
    "scancel": "Cancel jobs, or signal them.",
    "sinfo": "List partitions and nodes.",
    "scontrol": "Show, hold, release, requeue or update a job.",
    "sacctmgr": "Tell a program that asks that any account is accepted.",
    "sshare": "Tell a program that asks that no account has a share.",
}


@click.group()
def slurm() -> None:
    """Use Slurm's commands on the pool, with no Slurm."""


@slurm.command()
@click.argument("folder")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def install(folder: str, as_json: bool) -> None:
    """Write sbatch, srun and the rest into FOLDER.

    Scripts and programs find them once FOLDER is on the PATH. No file that is not Hirsel's is replaced.
    """
    from hirsel.slurm.real_commands import is_ours
    from hirsel.slurm_commands.install import install

    paths = install(folder)
    folder = os.path.dirname(paths[0])
    if as_json:
        show_json({"folder": folder, "commands": paths})
    else:
        show_lines([f"wrote {', '.join(COMMANDS)} in {folder}"])
    if not ((found := shutil.which("sbatch")) and is_ours(found)):
        before = f"{found} comes first on your PATH" if found else "that folder is not on your PATH"
        say(f'{before}; to use these commands, run\nexport PATH={shlex.quote(folder)}:"$PATH"')


class _SlurmCommand(click.Command):
    """This command hands its words on unread, since Slurm's flags follow other rules than Hirsel's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = args
        return []

    def invoke(self, ctx: click.Context) -> int:
        from hirsel.slurm_commands.main import run

        if pool := ctx.meta.get("pool"):
            os.environ["HIRSEL_SLURM_POOL"] = pool
        return run(str(self.name), ctx.meta["words"])


for _name in COMMANDS:
    slurm.add_command(_SlurmCommand(_name, help=_SUMMARIES[_name]))
