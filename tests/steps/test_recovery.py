"""What becomes of channels when a controller or a node is away, without any process."""

import asyncio
from types import SimpleNamespace as Of

import pytest

from hirsel.client.channels import Channel, Event
from hirsel.controller.api import channels as api
from hirsel.model import channels as c
from hirsel.model.errors import Conflict, Unavailable
from hirsel.model.messages import AskChannel
from hirsel.node.keeper.channels import table
from hirsel.node.keeper.channels.execution import ExecChannel


def test_after_a_new_link_only_a_command_that_nobody_reads_is_closed(monkeypatch):
    rank = object()
    channels = table.Channels(Of(running=[rank]), None, None, None, lambda _: None)
    for name in ("step0", "read", "left"):
        channels.open[1, 0, name] = execution = ExecChannel(rank, None, None, None)
        execution.is_step, execution.finished = name == "step0", True
    monkeypatch.setattr(table, "clock", lambda: 0)
    channels.forget_calls()
    channels.obey(AskChannel(1, 1, 0, "read", c.Read(0), None, None))
    monkeypatch.setattr(table, "clock", lambda: 10**6)
    channels.step([])
    assert [name for *_, name in channels.open] == ["step0", "read"]


@pytest.mark.parametrize(("step", "error"), [(True, Unavailable), (False, Conflict)])
def test_a_step_is_asked_for_again_while_its_node_is_away(monkeypatch, step, error):
    async def away(*_):
        raise Unavailable("the node does not answer")

    monkeypatch.setattr(api, "ask", away)
    monkeypatch.setattr(api, "_OPEN_TIMEOUT", 0.01)
    task = Of(attempt=Of(ticket=1, ranks=[Of(pid=2)]))
    controller = Of(channel_clients={}, pool=Of(state=Of(tickets={1: task})))
    request, rank = c.Execute(argv=(b"true",), processes=[], step=step), api.RankOf(task, task.attempt, 0)
    with pytest.raises(error, match="its node does not answer"):
        asyncio.run(api.open_named(controller, Of(stream=None, target="1"), rank, "name", request))


def test_a_client_reads_the_events_of_a_later_controller():
    answer = {"events": [{"process": 1, "exit_code": 3, "later": True}], "done": True}
    assert list(Channel(Of(persist=lambda *_: answer), "1", "id").events()) == [Event(1, exit_code=3)]
