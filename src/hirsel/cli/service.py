"""This command writes the systemd unit that starts this machine's part of a pool at boot."""

from __future__ import annotations

import os
import pwd
import sys
from pathlib import Path
from typing import Any

import click

from hirsel.cli.lifecycle import node_flags, own_home
from hirsel.cli.options import machine_options, reporting, the_pool
from hirsel.cli.printing import say, show_json
from hirsel.client.pool import InnerPool
from hirsel.config.settings import load_settings
from hirsel.daemon.systemd_unit import unit_text
from hirsel.home.files import lock_holder, read_json, write_all, write_file
from hirsel.home.layout import Home, default_home
from hirsel.home.users import own_name
from hirsel.model.errors import BadRequest, Conflict, Denied, HirselError
from hirsel.model.text import quoted

_UNIT = "hirsel.service"
_SYSTEM_FOLDER = "/etc/systemd/system"
_FOLDER_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME")


@click.group()
def service() -> None:
    """Have systemd start Hirsel at boot."""


@service.command()
@click.option("--system", is_flag=True, help="Write the system's unit, and not your own. It needs root.")
@click.option("--user", metavar="NAME", help="With --system, whose pool it is. [default: you]")
@click.option("--shared", is_flag=True, help="With --system, serve every user of its machines.")
@click.option("--listen", metavar="HOST:PORT", help="Let other machines join, as in 0.0.0.0:7711.")
@machine_options
@click.option("--print", "only_print", is_flag=True, help="Print the unit, and write nothing.")
@click.option("--force", is_flag=True, help="Replace a unit that differs.")
@reporting
def install(
    system: bool, user: str | None, shared: bool, only_print: bool, force: bool, as_json: bool, **options: Any
) -> None:
    """Write the systemd unit, which runs `hirsel up` with the options given here."""
    if (user or shared) and not system:
        raise click.UsageError(f"{'--user' if user else '--shared'} is for the system's unit; add --system")
    owner = _account(user) if user else own_name()
    if shared and owner != "root":
        raise BadRequest(f"a shared pool runs each job as its submitter, so it is root's, not {owner}'s")
    pool, flags = the_pool(), node_flags(options)
    load_settings(flags)
    home = own_home(pool) if owner == own_name() else None
    if home and "listen" in flags and os.path.exists(home.membership):
        raise Conflict("this machine has joined a pool, so it cannot hold another; see `hirsel leave`")
    command = [sys.executable, "-P", "-m", "hirsel", "up", "--foreground", *["--shared"] * shared]
    command += [f"--{name}={value}" for name, value in flags.items()]
    text = unit_text(command, _variables(pool, home), system, owner if system and owner != "root" else None)
    path, steps = _unit_path(system), _next_steps(system, home)
    if not only_print:
        _write(path, text, force)
    if as_json:
        show_json({"path": str(path), "written": not only_print, "unit": text, "next": steps})
    elif only_print:
        write_all(1, text.encode())
    else:
        say("\n".join([f"wrote {path}; to start it now and at each boot:", *steps]))


def _account(name: str) -> str:
    try:
        return pwd.getpwnam(name).pw_name
    except (KeyError, ValueError):
        raise BadRequest(f"--user {quoted(name)} is not a user of this machine") from None


def _variables(pool: InnerPool, home: Home | None) -> dict[str, str]:
    """Return what leads the service to the caller's home and config, or to the home named for another user.

    A default home is left unsaid, since it has the host's name, and machines may share one unit over NFS.
    """
    if home is None:
        named = pool.location.named or os.environ.get("HIRSEL_HOME")
        return {"HIRSEL_HOME": own_home(pool).path} if named else {}
    folders = {name: os.environ.get(name) for name in _FOLDER_VARIABLES}
    variables = {name: os.path.abspath(os.path.expanduser(path)) for name, path in folders.items() if path}
    if os.environ.get("HIRSEL_HOME") or home.path != default_home(variables).path:
        variables["HIRSEL_HOME"] = home.path
    return variables


def _unit_path(system: bool) -> Path:
    if system:
        return Path(_SYSTEM_FOLDER, _UNIT)
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "systemd/user", _UNIT).expanduser()


def _next_steps(system: bool, home: Home | None) -> list[str]:
    systemctl, steps = (
        "systemctl" if system else "systemctl --user",
        [] if system else ["loginctl enable-linger"],
    )
    if (
        home
        and lock_holder(home.daemon_lock)
        and not (read_json(home.daemon_options) or {}).get("foreground")
    ):
        steps.append("hirsel down --keep-jobs")
    return [*steps, f"{systemctl} daemon-reload", f"{systemctl} enable hirsel", f"{systemctl} restart hirsel"]


def _write(path: Path, text: str, force: bool) -> None:
    try:
        if path.exists() and not force and path.read_bytes() != text.encode():
            raise Conflict(f"{path} exists, and differs; --print shows the new unit, and --force writes it")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise Denied(f"cannot write in {path.parent}; the system's unit is written with sudo")
        write_file(str(path), text.encode())
        path.chmod(0o644)
    except OSError as error:
        raise HirselError(f"cannot write {path}: {error.strerror}") from None
