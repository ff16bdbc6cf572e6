"""Clients that cannot read the controller's home tell a restart from `hirsel down`."""

import time

import pytest

import hirsel
from hirsel.dask import WorkerStartError


def test_an_executor_on_a_joined_node_and_a_forward_with_a_token_stop_waiting_at_down(
    home, new_home, monkeypatch
):
    home.hirsel("up", "--cpus", "1", "--listen", "127.0.0.1:0")
    token = home.hirsel("token", "create").stdout.strip()
    (joined := new_home()).hirsel("join", home.hirsel("invite").stdout.strip(), "--name", "b", "--cpus", "1")
    monkeypatch.delenv("HIRSEL_TOKEN", raising=False)

    with hirsel.connect(joined.path) as pool, pool.executor(begin="+1h", max_workers=1) as executor:
        future, jobs = executor.submit(time.time), executor._cluster._jobs
        assert not jobs._is_down(hirsel.Unavailable("it restarts"))
        job = pool.submit(["true"], port=True, begin="+1h")
        forward = new_home().start("forward", job.id, env={"HIRSEL_TOKEN": token})
        assert "waits" in forward.stderr.readline()

        home.hirsel("down")

        with pytest.raises(WorkerStartError, match="hirsel down"):
            future.result(60)
    assert "brought down" in forward.communicate(timeout=60)[1] and forward.returncode == 125
