"""A model of one node's keeper and of its link, which delivers in order, late, or not at all."""

import math
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from hirsel.model import messages as m
from hirsel.model.records import Exit, StopRequest


@dataclass
class Work:
    start: m.Start
    task: m.TaskOrder
    released: bool = True
    halt: StopRequest | None = None
    killed: bool = False
    """It runs no more, but holds its memory until it is reaped."""


class Keeper:
    def __init__(self, hello, clock):
        self.hello, self.clock = hello, clock
        self.name = hello.info.name
        self.epoch = 0
        self.linked = False
        self.inbox, self.outbox = deque(), deque()
        self.waiting = {}
        """By ticket."""
        self.running, self.began, self.ended = {}, {}, {}
        """By ticket and rank."""
        self.freeze_at = math.inf
        self.spawned = []
        self.codes = {}
        """How each rank really exited."""

    @property
    def fenced(self):
        return not self.hello.info.local and self.clock() >= self.freeze_at

    def awake(self):
        """The ranks that get time on a CPU."""
        return [
            work
            for work in self.running.values()
            if not (work.killed or (self.fenced and work.start.requeue))
        ]

    def greet(self):
        self.linked = True
        self.outbox.clear()
        ready = [m.Ready(ticket, 29500) for ticket, work in self.waiting.items() if not work.released]
        return replace(
            self.hello,
            keeper=str(self.epoch),
            tickets=sorted({*self.waiting, *(ticket for ticket, _ in self.running)}),
            reports=[*self.began.values(), *self.ended.values(), *ready],
        )

    def cut(self):
        self.linked = False
        self.inbox.clear()
        self.outbox.clear()

    def lose_power(self):
        self.cut()
        self.epoch += 1
        self.waiting, self.running, self.began, self.ended = {}, {}, {}, {}

    def obey(self, order):
        match order:
            case m.Start():
                self._accept(order)
            case m.Go() if order.ticket in self.waiting:
                self.waiting[order.ticket].released = True
            case m.Stop():
                self._stop(order)
            case m.Recall():
                self.give_back(order.job)
            case m.Stored():
                for key in order.exits:
                    if self.ended.pop(key, None):
                        self.began.pop(key, None)
            case m.Pulse():
                self.freeze_at = order.clock + order.freeze_after
        self._start_what_is_due()

    def give_back(self, job=None):
        for ticket, work in list(self.waiting.items()):
            if work.start.ahead and job in (None, work.start.job):
                del self.waiting[ticket]
                self.outbox.append(m.Returned(ticket))

    def exit(self, key, code):
        work = self.running.pop(key)
        self.codes[key] = code
        self._end(key, Exit(at=self.clock(), code=code, halt=work.halt))
        self._start_what_is_due()

    def _accept(self, start):
        for task in start.tasks:
            key = task.ticket, next(iter(start.places))
            if task.ticket not in self.waiting and key not in self.began and key not in self.ended:
                self.waiting[task.ticket] = Work(start, task, released=start.world_size == 1)
                if start.world_size > 1:
                    self.outbox.append(m.Ready(task.ticket, 29500))

    def _stop(self, stop):
        if work := self.waiting.pop(stop.ticket, None):
            if work.start.world_size == 1:
                self.outbox.append(m.Returned(stop.ticket))
            else:
                for rank in work.start.places:
                    self._end((stop.ticket, rank), Exit(at=self.clock(), halt=stop.halt))
        for key in [key for key in self.running if key[0] == stop.ticket]:
            self.running[key].halt = self.running[key].halt or stop.halt
            self.running[key].killed |= not stop.halt.grace

    def _start_what_is_due(self):
        busy = {work.start.grant for work in self.running.values()}
        for ticket, work in list(self.waiting.items()):
            if work.released and work.start.grant not in busy and not self.fenced:
                busy.add(work.start.grant)
                del self.waiting[ticket]
                for rank in work.start.places:
                    self.running[ticket, rank] = Work(work.start, work.task)
                    self.began[ticket, rank] = m.Started(ticket, rank, 100 + rank, self.clock())
                    self.outbox.append(self.began[ticket, rank])
                    self.spawned.append((work.start.job, work.task.index, work.task.attempt, rank, ticket))

    def _end(self, key, exit):
        self.ended[key] = m.Ended(*key, exit)
        self.outbox.append(self.ended[key])
