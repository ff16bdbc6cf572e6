"""The port that the manual fixes for a firewall reaches PRRTE, whichever release's name it has."""

import subprocess

import psutil
import pytest

from hirsel.dvm.prrte import Prrte, find_prrte, head_arguments
from hirsel.node.keeper.spawn import free_port
from rigs.needs import need
from rigs.pools import eventually

OLD, NEW = "PRTE_MCA_oob_tcp_static_ipv4_ports", "PRTE_MCA_prte_static_ipv4_ports"


@pytest.mark.parametrize(
    ("given", "passed_on"),
    [({OLD: "1"}, ["1", "1"]), ({NEW: "2"}, ["2", "2"]), ({OLD: "1", NEW: "2"}, ["1", "2"])],
)
def test_either_name_is_passed_on_as_both(monkeypatch, given, passed_on):
    for name, value in given.items():
        monkeypatch.setenv(name, value)

    env = Prrte("/usr/bin").environment("/tmp")

    assert [env[OLD], env[NEW]] == passed_on


@pytest.mark.parametrize("name", [OLD, NEW])
def test_the_installed_prte_listens_on_the_port(monkeypatch, tmp_path, name):
    need(prrte := find_prrte(), "needs PRRTE")
    port = free_port(())
    monkeypatch.setenv(name, str(port))
    command = prrte.command(True, head_arguments({"localhost": 1}))

    with subprocess.Popen(command, cwd=tmp_path, env=prrte.environment(str(tmp_path))) as prte:
        try:
            process = psutil.Process(prte.pid)
            assert eventually(lambda: port in {each.laddr.port for each in process.net_connections()})
        finally:
            prte.kill()
