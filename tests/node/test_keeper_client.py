"""The agent's link to a keeper that holds its lock and does not listen."""

import asyncio

import pytest

from hirsel.home.layout import Home
from hirsel.model.errors import HirselError
from hirsel.node import keeper_client


def test_a_keeper_that_exits_while_it_is_asked_runs_no_job(tmp_path, monkeypatch):
    holders = iter([123, 123, None])
    monkeypatch.setattr(keeper_client, "lock_holder", lambda path: next(holders))

    assert asyncio.run(keeper_client.KeeperLink(Home(tmp_path)).running_jobs()) == []


def test_a_keeper_that_never_listens_is_named_in_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper_client, "lock_holder", lambda path: 123)
    monkeypatch.setattr(keeper_client, "_CONNECT_TIMEOUT", 0)

    with pytest.raises(HirselError, match="the keeper, process 123, does not answer"):
        asyncio.run(keeper_client.KeeperLink(Home(tmp_path)).running_jobs())
