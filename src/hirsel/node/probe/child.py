"""The probe's child is the only process that calls monitors. It imports neither Dask nor asyncio."""

from __future__ import annotations

import fcntl
import os
import resource
import select
import signal
import sys
from typing import BinaryIO

from hirsel.devices import Forbidden, Monitor, Trouble, Vendor
from hirsel.devices.changes import Change
from hirsel.devices.registry import Registry, described
from hirsel.model.errors import BadRequest
from hirsel.model.text import printable
from hirsel.node.probe.protocol import (
    Answered,
    Calling,
    Done,
    Failed,
    Reply,
    Round,
    Scanned,
    Target,
    decode_reply,
    decode_round,
    encode,
)


class Reader:
    """The reader carries out rounds, keeping each monitor open from one to the next."""

    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._registry = Registry()
        self._installed = self._registry.names()
        self._monitors: dict[str, Monitor | None] = {}

    def carry_out(self, order: Round) -> None:
        names = self._installed if order.settings.monitors is None else order.settings.monitors
        for name in [order.only.monitor] if order.only else dict.fromkeys(names):
            if order.only and order.change:
                self._change(order.only, *order.change)
            elif Target(name) not in order.skip:
                self._visit(name, order)
        self._say(Done())
        self._replies.flush()

    def _visit(self, name: str, order: Round) -> None:
        target = Target(name)
        try:
            first = name not in self._monitors
            if first:
                self._announce(Calling(target, "import"))
                self._monitors[name] = self._build(name, order)
            if (monitor := self._monitors[name]) is None:
                return
            # A monitor from before there were vendors may have an attribute of its own by this name.
            vendor = monitor.vendor if isinstance(monitor.vendor, Vendor) else None
            self._announce(Calling(target, "open" if first else "read", vendor))
            scan = monitor.scan()
            self._say(Scanned(target, scan))
        except Exception as error:
            self._say(_failure(target, error))
            return
        for key in scan.keys:
            card = Target(name, key)
            if card not in order.skip and order.only in (None, card):
                self._read(monitor, card, key)

    def _build(self, name: str, order: Round) -> Monitor | None:
        if order.settings.monitors is None and not self._registry.load(name).automatic:
            return None
        monitor = self._registry.build(name, order.settings.options.get(name, {}), order.seed)
        monitor.folder = order.folder
        return monitor

    def _change(self, target: Target, uuid: str, change: Change) -> None:
        self._announce(Calling(target, "change"))
        try:
            monitor = self._monitors.get(target.monitor)
            if monitor is None or target.key is None or monitor.read(target.key).uuid != uuid:
                raise Trouble("the card has gone since it was last read")
            monitor.change(target.key, change)
        except Exception as error:
            self._say(_failure(target, error))

    def _read(self, monitor: Monitor, target: Target, key: str) -> None:
        self._announce(Calling(target, "read"))
        try:
            card = monitor.read(key)
            self._say(Answered(target, card, monitor.notes(card)))
        except Exception as error:
            self._say(_failure(target, error))

    def _announce(self, call: Calling) -> None:
        self._say(call)
        self._replies.flush()

    def _say(self, reply: Reply) -> None:
        line = encode(reply)
        decode_reply(line)  # nothing else checks the types in what a plugin returns
        self._replies.write(line)


def _failure(target: Target, error: Exception) -> Failed:
    if isinstance(error, Trouble):
        advice = error.advice and printable(error.advice)
        return Failed(target, printable(error.text), advice, isinstance(error, Forbidden))
    if isinstance(error, BadRequest):
        return Failed(target, printable(str(error)), "Correct the node's config, or the plugin's install.")
    return Failed(target, f"its monitor failed: {described(error)}", "Report this to the monitor's author.")


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process group when the parent's end of a pipe closes.

    That needs no Python to run, so it works during a hung call. PR_SET_PDEATHSIG would too, but it also
    fires when the thread that started us ends.
    """
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    already_closed = select.poll()
    already_closed.register(lifeline)
    if already_closed.poll(0):
        sys.exit()


def main() -> None:
    lifeline, orders, replies = map(int, sys.argv[1:])
    _die_with_parent(lifeline)
    os.set_inheritable(orders, False)
    os.set_inheritable(replies, False)
    # A card that crashes every retry would fill the disk with cores.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        with open(orders, "rb") as lines, open(replies, "wb") as output:
            reader = Reader(output)
            for line in lines:
                reader.carry_out(decode_round(line))
    except BrokenPipeError:
        pass  # the parent has gone


if __name__ == "__main__":
    main()
