"""The API that answers for a Slurm pool between its allocations."""

import asyncio

import pytest

from hirsel.daemon.slurm.offline_api import OfflineApi
from hirsel.home.layout import Home
from hirsel.model.errors import Conflict, Denied
from hirsel.transport.http_server import Call, Caller

OWNER, OTHER = Caller("alice", admin=True, owner=True), Caller("bob", admin=False, owner=False)


@pytest.fixture
def ask(home, monkeypatch):
    """Return a function that calls the API of a pool with one job. Its `pauses` are the API's sleeps."""
    home.hirsel("run", "true")
    home.hirsel("down")
    folder = Home(str(home.path))
    monkeypatch.setenv("HIRSEL_CHECK_API", "1")

    async def answer(method, path, caller, fields):
        api = OfflineApi(folder)
        try:
            return await api.answer(method, Call(path, fields, None, caller))
        finally:
            api.close()

    def ask(method, path, caller=OWNER, **fields):
        return asyncio.run(answer(method, path, caller, fields))

    async def pause(seconds):
        ask.pauses.append(seconds)

    ask.pauses = []
    monkeypatch.setattr(asyncio, "sleep", pause)
    return ask


def test_it_has_the_guards_of_a_running_pool_and_pauses_only_when_it_has_no_news(ask):
    job = ask("POST", "/v1/jobs", command=["secret"], cwd="/")["id"]

    assert ask("GET", f"/v1/jobs/{job}")["command"] == ["secret"]
    assert ask("GET", f"/v1/jobs/{job}", OTHER)["command"] == []
    with pytest.raises(Denied, match="belongs to alice"):
        ask("POST", f"/v1/jobs/{job}/cancel", OTHER)
    with pytest.raises(Conflict, match="needs a running pool"):
        ask("POST", "/v1/tokens")

    cursor = ask("POST", f"/v1/jobs/{job}/output", follow=True, wait=1)["cursor"]
    assert ask("POST", "/v1/wait", jobs=["1"], wait=1)["done"] and ask.pauses == []
    ask("POST", f"/v1/jobs/{job}/output", follow=True, wait=1, cursor=cursor)
    assert not ask("POST", "/v1/wait", jobs=[job], wait=60)["done"] and ask.pauses == [1, 2]
