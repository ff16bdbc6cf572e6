"""These routes let a job's owner connect to its port. The port is never the caller's to name."""

from __future__ import annotations

from hirsel.controller.api.channels import open_channel, own_task, running_rank
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.servers import server_view
from hirsel.model.channels import Connect
from hirsel.model.errors import Conflict
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.options import check_names
from hirsel.model.records import Task
from hirsel.transport.http_server import Call


async def begin(controller: Controller, call: Call) -> View:
    """Check that the caller may connect. The audit log has this call, and not each connection."""
    check_names(call.fields, ())
    task = _task_with_port(controller, call)
    if task.state not in ("queued", "running"):
        raise Conflict(f"job {parse_ref(call.target)} is not running: it has ended as {task.state}")
    return {"server": server_view(controller, task)}


async def connect(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("token",))
    _task_with_port(controller, call)
    return await open_channel(controller, call, running_rank(controller, call, 0), Connect())


def _task_with_port(controller: Controller, call: Call) -> Task:
    task = own_task(controller, call)
    if controller.job(task.job).spec.port is None:
        raise Conflict(
            f"job {task.job} has no port; submit it with --port, and have its server listen on $HIRSEL_PORT"
        )
    return task
