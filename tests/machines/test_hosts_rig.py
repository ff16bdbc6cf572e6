"""The other tests here prove nothing unless test hosts are as separate as they seem."""

import subprocess

from rigs.pools import PYTHON, alive

LISTEN = "import socket, time; s = socket.create_server(('', 9000)); print(flush=True); time.sleep(600)"
CONNECT = "import socket; socket.create_connection(('b', 9000), %s)"


def test_hosts_are_apart_and_leave_nothing(network, new_home, tmp_path):
    a, b = network.hosts("a", "b")
    on_a = new_home(prefix=a.prefix)
    assert on_a.execute("sh", "-c", "hostname; echo $TMPDIR; pwd").stdout.split() == [
        "a",
        str(a.tmp),
        str(on_a.folder),
    ]
    assert "default" not in a.run("ip", "route")
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/file").touch()
    b.hide(tmp_path / "disk")
    assert [host.run("ls", tmp_path / "disk") for host in (a, b)] == ["file\n", ""]

    server = subprocess.Popen([*b.prefix, PYTHON, "-c", LISTEN], stdout=subprocess.PIPE)
    server.stdout.readline()
    assert (a.listening_ports(), b.listening_ports()) == (set(), {9000})
    network.partition([b])
    assert "timed out" in on_a.execute(PYTHON, "-c", CONNECT % 0.5, status=1).stderr
    network.heal()
    on_a.execute(PYTHON, "-c", CONNECT % 30)

    network.close()
    assert not any(map(alive, (server.pid, a.pid, b.pid)))
