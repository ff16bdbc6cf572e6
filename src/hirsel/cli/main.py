"""This module finds the command, and turns every error into one message and an exit status."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import NoReturn

import click

import hirsel
from hirsel.cli.printing import say
from hirsel.model.errors import HirselError, did_you_mean
from hirsel.model.text import quoted

_SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Run jobs": {
        "submit": ("run", "submit", "attach", "logs"),
        "terminal": ("shell",),
        "execute": ("exec",),
        "forward": ("forward",),
        "fetch": ("fetch",),
    },
    "Follow and control them": {
        "jobs": ("jobs", "show", "wait"),
        "results": ("results",),
        "job_control": ("cancel", "signal", "retry", "update", "hold", "resume"),
    },
    "The pool": {
        "top": ("status", "top"),
        "dashboard": ("dashboard",),
        "pool": ("doctor", "clear", "prune"),
        "lifecycle": ("up", "down"),
        "service": ("service",),
        "backups": ("backup", "restore"),
    },
    "Offerings, guests and pods": {
        "offerings": ("offerings", "offering", "lease", "release", "leases"),
        "guests": ("vm",),
        "kubernetes": ("kube-plugin",),
    },
    "A team": {"usage": ("usage",), "quotas": ("quota",), "users": ("user", "audit"), "accounts": ("token",)},
    "Reservations": {"reservations": ("reserve", "reservations", "unreserve")},
    "Several machines": {"machines": ("invite", "join", "leave", "node")},
    "Checkpoints": {"checkpoints": ("checkpoint",)},
    "Coming from Slurm": {"slurm": ("slurm",)},
    "Planning": {"simulate": ("simulate",)},
    "Your shell": {"completion": ("completion",), "help_text": ("help",)},
}
_MODULES = {
    name: module for section in _SECTIONS.values() for module, names in section.items() for name in names
}


class _Commands(click.Group):
    """This group imports a command's module only when that command is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            from hirsel.cli.help_text import command_meant_by

            meant = command_meant_by(cmd_name)
            advice = f"; {meant}" if meant else did_you_mean(cmd_name, _MODULES)
            ctx.fail(f"unknown command {quoted(cmd_name)}{advice}")
        command: click.Command = getattr(
            importlib.import_module(f"hirsel.cli.{_MODULES[cmd_name]}"), cmd_name.replace("-", "_")
        )
        if "_HIRSEL_COMPLETE" in os.environ:
            importlib.import_module("hirsel.cli.completion").add_completers(command, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            commands = [(name, self.get_command(ctx, name)) for names in section.values() for name in names]
            with formatter.section(title):
                formatter.write_dl([(name, c.get_short_help_str(66)) for name, c in commands if c])


def _print_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        print(f"hirsel {hirsel.__version__}")
        ctx.exit()


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.option("--pool", metavar="PATH", help="A pool's home or socket.")
@click.option(
    "--version",
    is_flag=True,
    callback=_print_version,
    expose_value=False,
    is_eager=True,
    help="Print the version.",
)
@click.pass_context
def cli(ctx: click.Context, pool: str | None) -> None:
    """Hirsel turns the GPU machines that you already have into one pool.

    \b
    hirsel run --gpu 10GB python train.py
    """
    ctx.meta["pool"] = pool


def main() -> NoReturn:
    for descriptor in range(3):  # a socket must not take the place of a stream that was closed
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    status = _run()
    with contextlib.suppress(OSError):
        if sys.stdout:
            sys.stdout.flush()
    os._exit(status)  # a thread may still be waiting for standard input


def _run() -> int:
    try:
        if "_HIRSEL_COMPLETE" in os.environ:
            cli.main(prog_name="hirsel")
        with cli.make_context("hirsel", sys.argv[1:] or ["--help"]) as ctx:
            return cli.invoke(ctx) or 0
    except click.exceptions.Exit as early:
        return early.exit_code
    except click.UsageError as error:
        say(error.format_message() + (f"\n`{error.ctx.command_path} --help` says more." if error.ctx else ""))
        return 2
    except HirselError as error:
        say(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        if os.environ.get("HIRSEL_DEBUG"):
            raise
        say(str(error) if isinstance(error, OSError) else f"{error!r}; HIRSEL_DEBUG=1 shows where")
        return HirselError.exit_status
