"""`salloc` holds nodes, and runs a command or a shell on this machine, from which `srun` uses them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading

from hirsel.client.line import Line
from hirsel.client.submission import submitters_environment
from hirsel.model.batch.programs import COMMANDS_FOLDER
from hirsel.model.batch.variables import without_job_variables
from hirsel.model.errors import HirselError
from hirsel.model.jobs.signals import parse_signal
from hirsel.model.launcher_env import STEP_VARIABLES
from hirsel.slurm_commands import connection
from hirsel.slurm_commands.allocation import Held, allocated, await_end
from hirsel.slurm_commands.errors import SlurmError, note, say
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.job_flags import JOB_FLAGS, from_variables, merged, usage

_OWN = "bell no-bell get-user-env=? I|immediate=? K|kill-command=? no-shell h|help usage"
FLAGS = Flags(f"{JOB_FLAGS} {_OWN} x11=?")


def main(argv: list[str]) -> int:
    typed, command = FLAGS.parse(argv, interspersed=False)
    options = merged([], from_variables("SALLOC_", FLAGS), typed)
    if "help" in options or "usage" in options:
        print(usage("salloc [FLAGS] [COMMAND [ARGUMENTS]]", _OWN))
        return 0
    if command[:1] == [":"]:
        raise SlurmError("heterogeneous jobs (:) are not supported: allocate each part by itself")
    if "x11" in options:
        raise SlurmError("--x11 is not supported: Hirsel forwards no display")
    kept, on_revoke = "no-shell" in options, None
    if kept and command:
        raise SlurmError("--no-shell runs no command")
    if "kill-command" in options:
        on_revoke = parse_signal(options["kill-command"] or ("HUP" if os.isatty(0) else "TERM"))
    inform = (lambda text: None) if "quiet" in options else note
    name = "no-shell" if kept else os.path.basename(command[0]) if command else "interactive"
    line = connection.line()
    with allocated(line, "salloc", options, name, kept) as held:
        inform(f"Granted job allocation {held.id}" + "\a" * ("bell" in options))
        if kept:
            return 0
        command = command or [os.environ.get("SHELL") or "/bin/sh"]
        held.status = _run(line, held, command, options.get("chdir"), on_revoke)
        inform(f"Relinquishing job allocation {held.id}")
    return held.status


def _run(line: Line, held: Held, command: list[str], folder: str | None, on_revoke: int | None) -> int:
    try:
        child = subprocess.Popen(command, cwd=folder, env=environment_in(line, held), close_fds=False)
    except OSError as error:
        say(f'error: Unable to exec command "{command[0]}": {error.strerror}')
        return 1
    for number in (signal.SIGINT, signal.SIGQUIT):  # a terminal sends these to the command too
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: child.send_signal(number))

    def watch() -> None:
        with contextlib.suppress(HirselError):
            await_end(line, held.id)
            if child.returncode is None:
                say(f"Job allocation {held.id} has been revoked.")
                if on_revoke:
                    child.send_signal(on_revoke)

    threading.Thread(target=watch, daemon=True).start()
    status = child.wait()
    return status if status >= 0 else 128 - status


def environment_in(line: Line, held: Held) -> dict[bytes, bytes]:
    """Return this process's variables, as they are for a command that uses the allocation."""
    env = without_job_variables(submitters_environment())
    env = {name: value for name, value in env.items() if not STEP_VARIABLES.fullmatch(name)}
    added = held.variables | {"HIRSEL_SLURM_PYTHON": sys.executable}
    added["PATH"] = os.pathsep.join([COMMANDS_FOLDER, *os.get_exec_path()])
    if pool := line.location.spelled():
        added["HIRSEL_SLURM_POOL"] = pool
    return env | {os.fsencode(name): os.fsencode(value) for name, value in added.items()}
