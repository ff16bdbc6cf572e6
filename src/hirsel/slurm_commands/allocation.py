"""This module holds nodes for `salloc`, and for an `srun` outside any job, while that command runs."""

from __future__ import annotations

import binascii
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hirsel.client.http import Connection
from hirsel.client.line import LONG_POLL, Line
from hirsel.model.batch.programs import HOLDER, HOLDER_UNTIL_TOLD
from hirsel.model.batch.variables import identity_variables, placement_variables
from hirsel.model.errors import HirselError
from hirsel.slurm_commands.errors import SlurmError, say
from hirsel.slurm_commands.job_request import job_request, submit
from hirsel.slurm_commands.units import parse_count

_QUIET_WAIT = 1.0
"""A job that starts within this many seconds is not said to be queued."""
_END_TIMEOUT = 10.0
_RETRY_INTERVAL = 0.2


@dataclass
class Held:
    """This is an allocation that has started."""

    id: str
    job: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    status: int = 0
    """The job is to end with this exit status."""
    released: threading.Event = field(default_factory=threading.Event)


@contextlib.contextmanager
def allocated(
    line: Line, command: str, options: Mapping[str, str | None], name: str, kept: bool = False
) -> Iterator[Held]:
    """Submit a job that only holds nodes, and wait for it. Unless it is `kept`, it ends with the block."""
    patience = parse_count(options["immediate"] or "1", "--immediate", 0) if "immediate" in options else None
    body, layout, *_ = job_request(line, command, options, name, HOLDER if kept else HOLDER_UNTIL_TOLD)
    body["options"]["no_requeue"] = True
    held = Held(submit(line, body | {"tied": not kept, "stdin": not kept}, "Unable to allocate resources"))
    try:
        if not kept:
            threading.Thread(target=_hold_tether, args=(line, held), daemon=True).start()
        held.job = _await_start(line, held.id, command, "quiet" in options, patience)
        nodes = [rank["node"] for rank in held.job["ranks"]]
        cpus = [max(1, int(rank["cpus"])) for rank in held.job["ranks"]]
        placement = placement_variables(nodes, cpus, layout.tasks, body["batch"]["cpus_per_task"])
        held.variables = body["batch"]["variables"] | placement
        held.variables |= identity_variables(int(held.id), None, 1)
        yield held
    except BaseException:
        with contextlib.suppress(HirselError):
            line.request("POST", f"/v1/jobs/{held.id}/cancel", {})
        raise
    else:
        if not kept:
            _release(line, held)
    finally:
        held.released.set()


def _await_start(line: Line, id: str, command: str, quiet: bool, patience: int | None) -> dict[str, Any]:
    began, queued, pause = time.monotonic(), False, 0.005
    while (job := line.persist("GET", f"/v1/jobs/{id}"))["state"] == "queued":
        waited = time.monotonic() - began
        if patience is not None and waited > max(patience, _QUIET_WAIT) and not job["attempt"]:
            raise SlurmError(f"Unable to allocate resources: Requested nodes are busy: {job['reason']}")
        if not queued and not quiet and waited > _QUIET_WAIT and not job["attempt"]:
            queued = True
            if command == "salloc":
                say(f"Pending job allocation {id}")
            say(f"job {id} queued and waiting for resources")
        time.sleep(pause := min(pause * 1.3, 0.5))
    if job["state"] != "running":
        raise SlurmError(f"Job allocation {id} has been revoked: {job['reason']}")
    if queued:
        say(f"job {id} has been allocated resources")
    return dict(job)


def await_end(line: Line, id: str) -> None:
    for _ in line.progress([id], every=LONG_POLL):
        pass


def _hold_tether(line: Line, held: Held) -> None:
    """Keep a connection open, by which the controller knows that this command is still there."""
    while not held.released.wait(0):
        with (
            contextlib.suppress(HirselError, OSError),
            contextlib.closing(Connection(line.location)) as tether,
        ):
            tether.request("POST", f"/v1/jobs/{held.id}/tether", {})
            tether.request("POST", f"/v1/jobs/{held.id}/stdin", {"offset": 0, "data": ""}, None)
            tether.socket.settimeout(None)
            tether.socket.recv(1)
        held.released.wait(_RETRY_INTERVAL)


def _release(line: Line, held: Held) -> None:
    """Tell the job's holder what status to exit with. If it does not hear, cancel the job."""
    data = binascii.b2a_base64(b"%d\n" % (held.status % 256), newline=False).decode()
    with contextlib.suppress(HirselError):
        try:
            line.request("POST", f"/v1/jobs/{held.id}/stdin", {"offset": 0, "data": data, "last": True})
            for _ in line.progress([held.id], _END_TIMEOUT):
                pass
        except (HirselError, TimeoutError):
            line.request("POST", f"/v1/jobs/{held.id}/cancel", {})
