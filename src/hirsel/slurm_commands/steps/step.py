"""This module runs one step within a running job."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hirsel.client import console
from hirsel.client.channels import Channel
from hirsel.client.jobs import path_of
from hirsel.client.line import LONG_POLL, Line
from hirsel.home.rlimits import own_soft_limits
from hirsel.home.threads import in_background
from hirsel.model.batch.file_names import fill
from hirsel.model.batch.ids import numeric_id
from hirsel.model.errors import BadRequest, HirselError
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.job_flags import Options
from hirsel.slurm_commands.steps import tasks
from hirsel.slurm_commands.steps.following import Follower, Rules
from hirsel.slurm_commands.steps.request import check_gpu_type, job_defaults, step_request
from hirsel.slurm_commands.steps.streams import Streams
from hirsel.slurm_commands.units import parse_count, parse_time

_BUSY = "Requested nodes are busy"
_QUIET_WAIT = 1.0
_END_TIMEOUT = 30.0
_STARTED_AT_ONCE = 16


def rules_of(options: Options) -> Rules:
    kill = options.get("kill-on-bad-exit", "0")
    at_once = {"quit-on-interrupt": signal.SIGKILL, "disable-status": signal.SIGINT}
    return Rules(
        on_failure=kill is None or bool(parse_count(kill, "--kill-on-bad-exit", 0)),
        time_limit=parse_time(options.get("time") or "0"),
        after_first_exit=parse_count(options.get("wait") or "0", "--wait", 0),
        on_interrupt=next((number for flag, number in at_once.items() if flag in options), None),
    )


class Step:
    """A step is checked when it is made, so that a wrong flag takes nothing from the job."""

    def __init__(
        self,
        line: Line,
        job: dict[str, Any],
        options: Options,
        command: Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        self._line, self._job, self._options, self._command, self._env = line, job, options, command, env
        self._path, self._ref = path_of(job["id"]) + "/steps", parse_ref(job["id"])
        self._job_id = numeric_id(self._ref.job, self._ref.task)
        annotations, names = job.get("annotations", {}), [rank["node"] for rank in job["ranks"]]
        defaults = job_defaults(env, annotations)
        self._request = request = step_request(options, defaults, names, os.path.basename(command[0]))
        typed = (env.get(f"SLURM_GPUS{each}", "") for each in ("", "_PER_NODE", "_PER_TASK"))
        models = (gpu["model"] or "" for rank in job["ranks"] for gpu in rank["gpus"])
        check_gpu_type(options, [annotations.get("slurm.gres", ""), *typed, *models])
        sharers = int(options.get("ntasks-per-gpu") or defaults.get("ntasks-per-gpu", 0))
        self._binding = tasks.binding_of(options, request["gpus_per_task"], sharers)
        self._distribution = tasks.distribution_of(options, request["mpi"])
        self._rules = rules_of(options)._replace(mpi=request["mpi"])
        mode = options.get("open-mode") or env.get("SLURM_OPEN_MODE") or annotations.get("slurm.open_mode")
        self._append = mode.lower().startswith("a") if mode else job["attempt"] > 1
        self._cwd = os.path.abspath(options.get("chdir") or ".")

    def run(self) -> int:
        """Return the step's exit status."""
        answer = self._create()
        end = {"step": answer["step"], "exit_code": 1}
        try:
            nodes = self._nodes(answer["parts"])
            name = functools.partial(
                self._file_name, answer["step"], {x: y for y in enumerate(nodes) for x in y[1].tasks}
            )
            streams = Streams(self._options, self._request["tasks"], self._append, name)
            with socket.socket() as held:  # as in Slurm, scripts find a port that no other step has
                held.bind(("127.0.0.1", 0))
                channels = self._start(answer, nodes, streams, held.getsockname()[1])
                with (
                    console.raw_terminal(channels[0]) if "pty" in self._options else contextlib.nullcontext()
                ):
                    worst = Follower(
                        f"{self._job_id}.{answer['step']}", nodes, channels, streams, self._rules
                    ).run()
            end |= {"exit_code": worst.exit_code, "signal": worst.signal}
            return worst.exit_code or 0
        finally:
            with contextlib.suppress(HirselError):  # the pool then ends the step once this process has gone
                self._line.persist("POST", self._path + "/end", end, time.monotonic() + _END_TIMEOUT)

    def _create(self) -> dict[str, Any]:
        immediate = "immediate" in self._options
        patience = parse_count(self._options.get("immediate") or "1", "--immediate", 0)
        body = {"request": self._request, "token": os.urandom(8).hex(), "wait": _QUIET_WAIT}
        began, inform = time.monotonic(), (lambda text: None) if "quiet" in self._options else note
        try:
            while (answer := self._line.persist("POST", self._path, body))["step"] is None:
                if immediate and time.monotonic() - began >= patience:
                    raise BadRequest(_BUSY)
                inform(f"Job {self._job_id} step creation temporarily disabled, retrying ({_BUSY})")
                body["wait"] = _QUIET_WAIT if immediate else LONG_POLL
        except HirselError as error:
            raise SlurmError(f"Unable to create step for job {self._job_id}: {error}") from None
        if body["wait"] == LONG_POLL:
            inform(f"Step created for job {self._job_id}")
        return dict(answer)

    def _nodes(self, parts: list[dict[str, Any]]) -> list[tasks.Node]:
        nodes, numbers = [], tasks.number_tasks([part["tasks"] for part in parts], self._distribution)
        for part, own in zip(parts, numbers, strict=True):
            rank = self._job["ranks"][part["rank"]]
            indices = [rank["gpus"][card]["index"] for card in part["cards"]]
            nodes.append(tasks.Node(rank["node"], part["rank"], part["cpus"], part["cards"], indices, own))
        return nodes

    def _file_name(
        self, step: int, nodes: Mapping[int, tuple[int, tasks.Node]], pattern: str, task: int
    ) -> str:
        (node_id, node), job = nodes[task], self._job
        name = self._options.get("job-name") or job["name"]
        own = {"job": self._ref.job, "index": self._ref.task, "name": name, "user": job["user"]}
        return os.path.join(
            self._cwd, fill(pattern, **own, node=node.name, node_id=node_id, task=task, step=step)
        )

    def _start(
        self, answer: dict[str, Any], nodes: list[tasks.Node], streams: Streams, port: int
    ) -> list[Channel]:
        os.umask(umask := os.umask(0))
        env = tasks.exported(self._options.get("export"), self._env)
        env = {
            name: value
            for name, value in env.items()
            if name not in ("SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
        }
        env |= tasks.step_variables(self._options, answer["step"], nodes, self._distribution)
        env |= self._launcher_variables(answer["addresses"], port) | {"SLURM_UMASK": f"{umask:04o}"}
        shared = {
            "step": answer["step"],
            "command": self._found(env.get("PATH")),
            "env": env,
            "cwd": self._cwd,
        }
        shared |= {"umask": umask, "limits": own_soft_limits(), "append": self._append}
        bodies: list[dict[str, Any]] = [
            shared | {"rank": x.rank, "tasks": self._tasks(x, at, streams)} for at, x in enumerate(nodes)
        ]
        start = functools.partial(Channel.open, self._line, self._job["id"], "steps/start")
        channels = [start(bodies[0])]  # the others of an MPI step are told its port
        if bodies[1:]:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(_STARTED_AT_ONCE) as threads:
                channels += threads.map(start, bodies[1:])
        fed = [
            x
            for x, body in zip(channels, bodies, strict=True)
            if any("input" not in y for y in body["tasks"])
        ]
        in_background(console.feed, fed, "pty" in self._options)
        return channels

    def _found(self, path: str | None) -> Sequence[str]:
        """Return the command. As in Slurm, a program that is not on the PATH may be in the step's folder."""
        name, *arguments = self._command
        if "/" in name or shutil.which(name, path=path) or not shutil.which(name, path=self._cwd):
            return self._command
        return [os.path.join(self._cwd, name), *arguments]

    def _launcher_variables(self, addresses: list[str], port: int) -> dict[str, str]:
        """Describe where `srun` runs. Away from the job's nodes, it gives the address of the first."""
        names, here = [rank["node"] for rank in self._job["ranks"]], self._env.get("HIRSEL_NODE")
        variables = dict.fromkeys(
            ("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"),
            addresses[names.index(here) if here in names else 0],
        )
        variables |= dict.fromkeys(("SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT"), str(port))
        if cpus := self._env.get("SLURM_JOB_CPUS_PER_NODE"):
            variables["SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0"] = cpus
        return variables | {"SRUN_DEBUG": "3"}

    def _tasks(self, node: tasks.Node, node_id: int, streams: Streams) -> list[dict[str, Any]]:
        described: list[dict[str, Any]] = []
        for local, task in enumerate(node.tasks):
            cards = self._binding(local, node.cards)
            own = {"env": tasks.task_variables(node, node_id, local, cards), "cards": cards}
            terminal = console.terminal_size() if "pty" in self._options and task == 0 else None
            described.append({**own, **streams.files_of(task), "terminal": terminal})
        return described
