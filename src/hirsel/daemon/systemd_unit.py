"""This module composes the systemd unit that starts Hirsel on a machine."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

_PLAIN = re.compile(r"[-A-Za-z0-9_./:=,+@]+")
_UNWRITABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_SERVICE = """\
Restart=on-failure
RestartSec=2
# Stopping or restarting the service leaves the keeper and its jobs running.
KillMode=process
# A job that the kernel kills for lack of memory does not stop the service.
OOMPolicy=continue
# Lets the keeper give each rank a cgroup.
Delegate=yes
# systemd's own bound is too few threads for a machine full of jobs.
TasksMax=75%
# NCCL and MPI lock memory for InfiniBand. A user's unit gets no more than the system gives user@.service.
LimitMEMLOCK=infinity"""


def unit_text(command: Sequence[str], variables: Mapping[str, str], system: bool, user: str | None) -> str:
    """Return a unit that runs the command, whose words reach it unchanged."""
    if re.search(r"""["'\\$]""", command[0]):
        raise BadRequest(
            f"systemd cannot start {quoted(command[0])}; install Hirsel in a path with no quote, \\ or $"
        )
    lines = ["[Unit]", "Description=Hirsel GPU pool"]
    if system:
        lines += ["Wants=network-online.target", "After=network-online.target remote-fs.target"]
    lines += ["", "[Service]", "Type=notify", *([f"User={_word(user)}"] if user else [])]
    lines += [f"Environment={_word(f'{name}={value}')}" for name, value in variables.items()]
    lines += ["ExecStart=" + " ".join(_word(word.replace("$", "$$")) for word in command), _SERVICE]
    lines += ["", "[Install]", f"WantedBy={'multi-user' if system else 'default'}.target", ""]
    return "\n".join(lines)


def _word(text: str) -> str:
    if _UNWRITABLE.search(text):
        raise BadRequest(f"{quoted(text)} has a character that a systemd unit cannot hold")
    if _PLAIN.fullmatch(text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
