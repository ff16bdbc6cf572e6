"""This module finds the environment that this process's user has on logging in to this machine."""

from __future__ import annotations

import contextlib
import os
import pwd
import signal
import subprocess
import tempfile

from hirsel.model.errors import HirselError
from hirsel.model.limits import MAX_COMMAND_BYTES

_TIMEOUT = 30.0
_MARK = b"\0hirsel-environment\0"
_PRINT = r"""/bin/sh -c 'printf "\000hirsel-environment\000"; exec /usr/bin/env -0'"""
"""This command prints the mark and then the variables. A profile may print what it likes before them."""
_SHELLS_OWN = (b"_", b"SHLVL", b"PWD", b"OLDPWD", b"HIRSEL_TOKEN")


def login_environment() -> dict[bytes, bytes]:
    """Run the user's login shell, and return its variables. An account that cannot log in gets `sh`."""
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/", "SHELL": "/bin/sh"}
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(os.geteuid())
        env |= {"USER": account.pw_name, "LOGNAME": account.pw_name, "HOME": account.pw_dir}
        if os.path.basename(account.pw_shell) not in ("", "nologin", "false"):
            env["SHELL"] = account.pw_shell
    env |= {name: os.environ[name] for name in ("HOME", "LANG") if name in os.environ}
    shell, failure = env["SHELL"], "--clean-env needs the login environment, and the login shell"
    # A file and not a pipe, which a program that the profile leaves running would keep open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                ["-" + os.path.basename(shell), "-c", _PRINT],
                executable=shell,
                env=env,
                cwd=env["HOME"] if os.access(env["HOME"], os.X_OK) else "/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise HirselError(f"{failure} {shell} cannot be run: {error.strerror}") from None
        try:
            process.wait(_TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise HirselError(f"{failure} {shell} took over {_TIMEOUT:g} s; look at its profile") from None
        output.seek(0)
        _, mark, listing = output.read(2 * MAX_COMMAND_BYTES).partition(_MARK)
    if not mark:
        raise HirselError(
            f"{failure} {shell} ended early, with status {process.returncode}; look at its profile"
        )
    variables = (entry.partition(b"=") for entry in listing.split(b"\0")[:-1])
    return {name: value for name, equals, value in variables if name and equals and name not in _SHELLS_OWN}
