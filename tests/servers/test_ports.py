"""How `--port` is read, and what a keeper decides about a port."""

import contextlib
import os
import socket

import pytest

from hirsel.cli.submit import submit
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.submission import parse_submission
from hirsel.node.keeper.programs import CannotStart
from hirsel.node.keeper.server_ports import NoServer, server_address, take_port


@pytest.mark.parametrize(
    ("line", "port", "command"),
    [
        ("--port jupyter lab --port 1", "any", "jupyter lab --port 1"),
        ("--port 8000 serve", "8000", "serve"),
        ("--port=8000 serve --port x", "8000", "serve --port x"),
        ("--gpu 1 -n 2 --snapshot --port --cpus 2 serve", "any", "serve"),
        ("-n2 --port 2to3", "any", "2to3"),
        ("--port -- 80 --port", "any", "80 --port"),
        ("--name --port serve --port x", None, "serve --port x"),
    ],
)
def test_a_bare_port_does_not_take_the_program_for_its_number(line, port, command):
    given = submit.make_context("submit", line.split()).params

    assert (given["port"], " ".join(given["command"])) == (port, command)


def spec_with(**options):
    return parse_submission({"command": ["serve"], "cwd": "/", "options": options}).spec


def test_what_a_port_may_be():
    assert [spec_with(port=each).port for each in (True, "any", 1, "8000", False, "none")] == [
        0,
        0,
        1,
        8000,
        None,
        None,
    ]
    assert spec_with(port=True).needs.keeper.option == "--port" and spec_with(port=False).needs.keeper is None
    assert spec_with(port=80, array="0-3%1").port == 80
    for options in ({"port": 65536}, {"port": "80:80"}, {"port": -1}, {"port": 80, "array": "0-3"}):
        with pytest.raises(BadRequest, match="--port"):
            spec_with(**options)


def test_a_port_is_one_jobs_even_before_its_server_listens():
    first = take_port(0, 0)
    with pytest.raises(CannotStart, match="another job"):
        take_port(first.number, 0)
    assert take_port(first.number, 1).number == first.number
    with (
        socket.create_server(("127.0.0.1", first.number)),
        pytest.raises(CannotStart, match="another program"),
    ):
        first.release()
        take_port(first.number, 0)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1"])
def test_a_server_is_found_where_it_listens_unless_it_is_another_users(host, monkeypatch):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with contextlib.closing(server):
        port, other = server.getsockname()[1], os.geteuid() + 1

        assert server_address(port) == (family, host)
        monkeypatch.setattr(os, "geteuid", lambda: other)
        with pytest.raises(NoServer, match="another user"):
            server_address(port)
