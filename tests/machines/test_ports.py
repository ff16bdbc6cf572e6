"""A pool opens one port, and it gives nothing to a caller whose certificate is not a member's."""

import json

from rigs.pools import PYTHON

# Prints what the controller answers to a request for its status, for each way of asking.
CALLER = """
import asyncio, json, socket, ssl, sys
from distributed.core import rpc

def context(purpose):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([purpose])
    if key:
        context.load_cert_chain(key)
    return context

def over_http(purpose):
    connection = socket.create_connection(("a", 7711), 30)
    try:
        connection = context(purpose).wrap_socket(connection) if purpose else connection
        connection.sendall(b"GET /v1/status HTTP/1.0\\r\\n\\r\\n")
        return connection.makefile("rb").read().decode("latin-1")
    except (ssl.SSLError, ConnectionError):
        return ""

async def over_dask():
    try:
        async with rpc("tls://a:7711", connection_args={"ssl_context": context("hirsel-dask")}) as scheduler:
            return (await scheduler.identity())["type"]
    except OSError:
        return ""

for key in sys.argv[1:]:
    answers = {purpose: over_http(purpose) for purpose in ("", "http/1.1", "hirsel-enrol")}
    print(json.dumps(answers | {"dask": asyncio.run(over_dask())}))
"""


def test_only_a_member_gets_anything_from_the_one_port(lab, gate):
    a, b, c = lab.pool("abc")
    other = lab.machine("other")
    other.hirsel("up", "--listen", "7711")
    for path, name in (
        (c.path / "hosts/c/node.pem", "removed"),
        (other.path / "authority/owner.pem", "foreign"),
    ):
        (b.folder / name).write_bytes(path.read_bytes())
    lab.running(a.submit("--each-node", *gate.command))
    assert [machine.host.listening_ports() for machine in (a, b, c)] == [{7711}, set(), set()]
    gate.open()
    a.hirsel("wait", "--all")
    a.hirsel("node", "remove", "c")

    keys = (b.path / "hosts/b/node.pem", "", "foreign", "removed")
    member, nobody, foreign, removed = map(
        json.loads, b.execute(PYTHON, "-c", CALLER, *keys).stdout.splitlines()
    )

    assert '"nodes"' in member["http/1.1"] and member["dask"].endswith("Scheduler")
    assert nobody[""] == nobody["dask"] == ""
    assert nobody["http/1.1"].startswith("HTTP/1.1 401") and '"nodes"' not in nobody["http/1.1"]
    assert not any(foreign.values())
    assert "was removed" in removed["http/1.1"] and removed["dask"] == ""
    for answer in (nobody["hirsel-enrol"], removed["hirsel-enrol"]):
        assert "there is no route" in answer
    assert {name: node["state"] for name, node in lab.nodes().items()} == {"a": "up", "b": "up"}
