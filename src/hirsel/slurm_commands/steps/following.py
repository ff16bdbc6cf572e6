"""This module follows a step's tasks to their end: it carries their output, and stops them when it must."""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from hirsel.client import console
from hirsel.client.channels import Channel, Event
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError
from hirsel.slurm_commands.errors import say
from hirsel.slurm_commands.steps.streams import Streams
from hirsel.slurm_commands.steps.tasks import Node

_KILL_WAIT = 30.0
"""A task has this long between SIGTERM and SIGKILL, as by Slurm's default."""
_GATHER = 0.1
"""Tasks of one node that fail alike within this long share one message."""
_QUEUED_EVENTS = 64


class Rules(NamedTuple):
    """These say when `srun` stops a step."""

    on_failure: bool = False
    mpi: bool = False
    """The others cannot go on without a task that has failed, whose status is then the step's."""
    time_limit: float | None = None
    after_first_exit: float | None = None
    on_interrupt: int | None = None
    """The first Ctrl-C sends this signal. Without one, only a second within a second sends SIGINT."""


class Follower:
    """A thread reads each node's channel, and the main thread acts on what they read."""

    def __init__(
        self, name: str, nodes: Sequence[Node], channels: Sequence[Channel], streams: Streams, rules: Rules
    ) -> None:
        self._name, self._nodes, self._channels = name, nodes, channels
        self._streams, self._rules = streams, rules
        self._events: queue.Queue[tuple[Node, Event | HirselError | None]] = queue.Queue(_QUEUED_EVENTS)
        self._worst = Event(0, exit_code=0)
        self._failures: dict[tuple[str, str], list[int]] = {}
        self._stop_at = time.monotonic() + (rules.time_limit or math.inf)
        self._why = f"*** STEP {name} CANCELLED DUE TO TIME LIMIT ***"
        self._kill_at = self._tell_at = math.inf
        self._interrupted_at, self._interrupts_sent = -math.inf, 0

    def run(self) -> Event:
        """Return the end of the task whose status is the step's, which is the highest."""
        console.on_signals(console.PASSED_ON, self._on_signal)
        for node, channel in zip(self._nodes, self._channels, strict=True):
            in_background(self._read, node, channel)
        unfinished = len(self._nodes)
        while unfinished:
            left = min(self._stop_at, self._kill_at, self._tell_at) - time.monotonic()
            with contextlib.suppress(queue.Empty):
                node, event = self._events.get(timeout=None if left == math.inf else max(left, 0))
                if isinstance(event, HirselError):
                    raise event
                if event is None:
                    unfinished -= 1
                elif event.data:
                    self._streams.write(node.tasks[event.process], event.stream, event.data)
                else:
                    self._on_exit(node, event)
            self._do_what_is_due()
        self._tell_failures()
        return self._worst

    def _read(self, node: Node, channel: Channel) -> None:
        try:
            for event in channel.events():
                self._events.put((node, event))
            self._events.put((node, None))
        except HirselError as error:
            self._events.put((node, error))

    def _on_exit(self, node: Node, event: Event) -> None:
        task, now, rules = node.tasks[event.process], time.monotonic(), self._rules
        self._streams.finish(task)
        if event.problem:
            say(f"error: {node.name}: task {task}: {event.problem}")
            event = event._replace(
                exit_code={127: 2, 126: 13}.get(event.exit_code or 0, 1)
            )  # Slurm's are errnos
        if (
            rules.after_first_exit
            and now + rules.after_first_exit < self._stop_at
            and self._kill_at == math.inf
        ):
            self._stop_at, self._why = (
                now + rules.after_first_exit,
                f"First task exited {rules.after_first_exit:g}s ago",
            )
        if not event.exit_code:
            return
        how = signal.strsignal(event.signal) if event.signal else f"Exited with exit code {event.exit_code}"
        self._failures.setdefault((node.name, how or ""), []).append(task)
        self._tell_at = min(self._tell_at, now + _GATHER)
        if event.exit_code > (self._worst.exit_code or 0) and not (rules.mpi and self._worst.exit_code):
            self._worst = event
        if (rules.on_failure or rules.mpi) and self._kill_at == math.inf:
            self._stop_at, self._why = min(self._stop_at, self._tell_at), f"Terminating StepId={self._name}"

    def _do_what_is_due(self) -> None:
        now = time.monotonic()
        if self._tell_at <= now:
            self._tell_failures()
        if self._stop_at <= now:
            say(f"error: {self._why}")
            self._stop_at, self._kill_at = math.inf, now + _KILL_WAIT
            self._send(signal.SIGTERM)
        elif self._kill_at <= now:
            self._kill_at = now + 1
            self._send(signal.SIGKILL)

    def _tell_failures(self) -> None:
        for (node, how), tasks in self._failures.items():
            say(f"error: {node}: task{'s' * (len(tasks) > 1)} {_ranges(tasks)}: {how}")
        self._failures, self._tell_at = {}, math.inf

    def _on_signal(self, number: int) -> None:
        if number in (signal.SIGHUP, signal.SIGQUIT) or (number == signal.SIGINT and self._interrupts_sent):
            say("forcing job termination")
            number = signal.SIGKILL
        elif number == signal.SIGINT:
            earlier, self._interrupted_at = self._interrupted_at, time.monotonic()
            if self._rules.on_interrupt is None and self._interrupted_at - earlier > 1:
                say("interrupt (one more within 1 sec to abort)")
                return
            say(f"sending Ctrl-C to StepId={self._name}")
            number, self._interrupts_sent = self._rules.on_interrupt or number, 1
        if not self._send(number) and number == signal.SIGKILL:  # the pool ends the step once this has gone
            self._events.put((self._nodes[0], HirselError("the step could not be reached")))

    def _send(self, number: int) -> bool:
        sent = True
        for node, channel in zip(self._nodes, self._channels, strict=True):
            try:
                channel.signal(number, passed_on=True)
            except HirselError as error:
                say(f"error: signal {number} did not reach {node.name}: {error}")
                sent = False
        return sent


def _ranges(numbers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
