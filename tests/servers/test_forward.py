"""`hirsel forward` carries real servers' traffic."""

import asyncio
import hashlib
import http.client
import json
import os
import signal
import socket
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
from tornado.websocket import websocket_connect

import hirsel
from rigs.browser import fetch
from rigs.pools import PYTHON, Home, end_tagged, eventually, kill

SERVER = Path(__file__).with_name("server.py")
BLOCK = bytes(range(256)) * 256


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("servers"), tag := os.urandom(8).hex())
    home.hirsel("up", "--cpus", "8")
    yield home
    end_tagged(tag)
    assert "Traceback" not in home.log(), home.log()


@pytest.fixture(scope="module")
def pool(home):
    with mock.patch.dict(os.environ, home.env, clear=True), hirsel.connect(home.path) as pool:
        yield pool


def server_of(job):
    return eventually(lambda: job.show().server)


@pytest.fixture(scope="module")
def served(home, pool):
    """A job, and the local port that leads to its server."""
    job = home.submit("--name", "web", "--port", PYTHON, SERVER, "127.0.0.1", "{port}")
    forward = home.start("forward", "web")
    port = urlsplit(forward.stdout.readline().strip()).port
    eventually(lambda: "listening" in pool.job(job).logs())
    yield job, port
    forward.send_signal(signal.SIGINT)
    assert "Traceback" not in forward.communicate(timeout=60)[1] and forward.returncode == 130


def ask(port, path="/", body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST" if body else "GET", path, body, {"Connection": "close"})
    return connection.getresponse()


def test_show_gives_the_address_that_the_server_was_told(home, served):
    job, port = served
    server = home.show(job)["server"]

    assert server["address"] == f"127.0.0.1:{server['port']}" and server["node"] == home.node()["name"]
    assert server["address"] in home.hirsel("show", job).stdout
    assert json.load(ask(port))["port"] == str(server["port"]) != str(port)
    assert "already has" in home.refused("forward", job, server["port"])


def test_many_websockets_at_once_outlast_the_controller(home, served):
    async def talk():
        url = f"ws://127.0.0.1:{served[1]}/echo"
        sockets = await asyncio.gather(*(websocket_connect(url, connect_timeout=60) for _ in range(80)))
        for word in ("before", "after"):
            for number, each in enumerate(sockets):
                await each.write_message(f"{word} {number}")
            assert [await each.read_message() for each in sockets] == [f"{word} {n}" for n in range(80)]
            if word == "before":
                kill(home.controller_pid())
        for each in sockets:
            each.close()

    asyncio.run(talk())


def test_large_transfers_arrive_whole_and_a_slow_reader_holds_the_server_back(served):
    port, upload = served[1], os.urandom(8 * 2**20)
    assert ask(port, body=upload).read().decode() == hashlib.sha256(upload).hexdigest()

    endless, seen = ask(port, "/blocks/1000000"), [-1, -2, -3]
    eventually(lambda: seen.append(json.load(ask(port))["sent"]) or len(set(seen[-4:])) == 1)

    assert 0 < seen[-1] < 100 * 2**20  # the kernel's buffers hold most of that
    count = seen[-1] // len(BLOCK) + 32
    assert endless.read(count * len(BLOCK)) == BLOCK * count
    endless.close()


COUNTER = """
import os, socket, time
while not os.path.exists(os.environ["GATE"]):
    time.sleep(0.01)
server = socket.create_server(("127.0.0.1", int(os.environ["HIRSEL_PORT"])))
print("listening")
connection = server.accept()[0]
connection.sendall(b"%d" % len(connection.makefile("rb").read()))
"""


def test_it_waits_for_the_job_and_the_server_passes_on_half_a_close_and_ends_with_the_job(
    home, pool, new_gate
):
    first, listen = new_gate(), new_gate()
    before = pool.submit(first.command, port=True)
    number = server_of(before)["port"]
    job = pool.submit([PYTHON, "-c", COUNTER], after=before, port=number, extra_env={"GATE": listen.path})
    assert "is not free" in pool.submit(["true"], port=number).wait(60).reason
    forward = home.start("forward", job.id)
    assert "waits" in forward.stderr.readline()
    first.open()
    address = "127.0.0.1", urlsplit(forward.stdout.readline().strip()).port

    with pytest.raises(ConnectionResetError), socket.create_connection(address, 60) as early:
        early.recv(1)
    listen.open()
    eventually(lambda: "listening" in job.logs())
    with socket.create_connection(address, 60) as connection:
        connection.sendall(b"x" * 70_000)
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read() == b"70000"

    said = forward.communicate(timeout=60)[1]
    assert (
        forward.returncode == 0 and f"nothing listens on its port, {number}" in said and "succeeded" in said
    )
    assert job.show().server is None and "has ended" in home.refused("forward", job.id)


def test_each_task_has_its_own_port_and_other_jobs_have_none(pool, gate):
    script = f'echo "${{HIRSEL_PORT-none}}" {{port}}; {gate.shell}'
    plain = pool.submit(["sh", "-c", script], extra_env={"HIRSEL_PORT": "1"})
    array = pool.submit(gate.command, port=True, array="0-1")
    ports = {server_of(pool.job(f"{array.id}.{index}"))["port"] for index in (0, 1)}

    assert len(ports) == 2 and "server" not in plain.show()
    for job, said in ((array, "name one of its tasks"), (plain, "has no port")):
        with pytest.raises(hirsel.BadRequest, match=said):
            job.forward()
    gate.open()
    assert plain.wait(60) and plain.logs() == "none {port}\n"


def test_python_forwards_too_and_cannot_name_the_far_port(home, served):
    with hirsel.connect(home.path) as pool:
        with pool.job(served[0]).forward() as local:
            assert json.load(ask(local.port))["port"] == str(local.server["port"])
        with pytest.raises(ConnectionRefusedError):
            ask(local.port)
        with pytest.raises(hirsel.BadRequest, match="unknown option 'port'"):
            pool.request("POST", f"/v1/jobs/{served[0]}/forward/connect", {"port": local.server["port"]})


def test_a_read_only_token_and_a_dashboard_cannot_forward(home, served):
    token = home.json("token", "create", "--read-only")["token"]

    assert "read-only" in home.refused("forward", served[0], env={"HIRSEL_TOKEN": token})
    link = home.json("dashboard")["url"]
    for route in ("forward", "forward/connect", "channel/read"):
        assert fetch(link, f"/v1/jobs/{served[0]}/{route}", "POST")[0] == 403


PEER = """
import os, socket
server = socket.create_server(("0.0.0.0", int(os.environ["HIRSEL_PORT"])))
print("listening")
while connection := server.accept()[0]:
    port = ":%04X" % connection.getpeername()[1]
    connection.sendall(next(x.split()[7] for x in open("/proc/net/tcp") if port in x[:22]).encode())
    connection.close()
"""
READ = (
    "import socket, sys; print(socket.create_connection(('127.0.0.1', int(sys.argv[1]))).recv(99).decode())"
)


def test_in_a_shared_pool_only_the_owner_connects_and_does_so_as_herself(team):
    team.start()
    other = team.join("b")
    alice, bob = team.user("alice"), team.user("bob")
    job = alice.submit("--on", "b", "--port", PYTHON, "-c", PEER)
    forward = alice.start("forward", job, "8123")
    assert forward.stdout.readline() == "http://127.0.0.1:8123\n"
    eventually(lambda: "listening" in alice.logs(job))

    assert alice.execute(PYTHON, "-c", READ, 8123).stdout == "61001\n"
    assert alice.show(job)["server"]["address"].startswith(other.host.address + ":")
    assert not {"server", "port"} & bob.show(job).keys()
    for user in (bob, team.user("admin")):
        assert "belongs to alice" in user.refused("forward", job)
    alice.hirsel("cancel", job)
    assert "cancelled" in forward.communicate(timeout=60)[1]
