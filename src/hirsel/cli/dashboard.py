"""This command starts and stops the dashboard."""

from __future__ import annotations

import contextlib
import os
import socket

import click

from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome
from hirsel.client.pool import Pool
from hirsel.dashboard import launch
from hirsel.dashboard.guard import is_loopback, parse_url
from hirsel.dashboard.paths import Options, Place
from hirsel.home.users import own_name
from hirsel.model.addresses import format_address, parse_address
from hirsel.model.errors import Conflict


@click.command()
@click.option("--listen", metavar="[HOST:]PORT", help="[default: a free port, on loopback unless shared]")
@click.option("--url", help="Where a proxy shows it, as in https://lab.example.org/hirsel/.")
@click.option("--tls/--no-tls", default=None, help="[default: in a shared pool, or off loopback]")
@click.option("--cert", metavar="FILE", help="A certificate in PEM. [default: one that it signs itself]")
@click.option("--key", metavar="FILE", help="Its private key, if that is not in the same file.")
@click.option("--foreground", is_flag=True, help="Stay in the foreground, as under systemd.")
@click.option("--stop", is_flag=True, help="Stop it. Its link then works no more.")
@reporting
def dashboard(
    listen: str | None,
    url: str | None,
    tls: bool | None,
    cert: str | None,
    key: str | None,
    foreground: bool,
    stop: bool,
    as_json: bool,
) -> None:
    """Serve the pool's web page, and print a link that signs you in.

    It runs in the background until --stop or `hirsel down`.
    """
    pool, named = the_pool(), click.get_current_context().meta.get("pool")
    place = Place(pool.location)
    if stop:
        stopped = launch.stop(place)
        words = "stopped the dashboard" if stopped else "no dashboard was running"
        show_outcome(as_json, {"stopped": stopped}, words)
        return
    if (key and not cert) or (cert and tls is False):
        raise click.UsageError("--key needs --cert, and --cert needs TLS")
    shared = pool.request("GET", "/v1/me")["shared"]
    host, port = _address(pool, listen, shared)
    options = Options(
        host,
        port,
        bool(cert or shared or not is_loopback(host)) if tls is None else tls,
        url and parse_url(url),
        *(path and os.path.abspath(path) for path in (cert, key)),
    )
    if foreground:
        os.execv((command := launch.command(named, options, True))[0], command)
    record = launch.running(place) or launch.start(place, named, options)
    if (listen or url or cert or tls is not None) and Options(*record["options"]) != options:
        raise Conflict("your dashboard already runs with other options; `hirsel dashboard --stop` stops it")
    if as_json:
        show_json({name: record[name] for name in ("url", "pid", "port", "fingerprint")})
        return
    show_lines([record["url"]])
    notes = ["whoever has this link can look as you, and cancel your jobs; --stop ends it"]
    if record["fingerprint"]:
        notes.append(
            f"Your browser will ask about its certificate, whose SHA-256 is {record['fingerprint']}."
        )
    if is_loopback(record["host"]) and not Options(*record["options"]).url:
        tunnel = f"{record['port']}:{format_address(record['host'], record['port'])}"
        notes.append(f"From another machine, first: ssh -NL {tunnel} {own_name()}@{os.uname().nodename}")
    say("\n".join(notes))


def _address(pool: Pool, listen: str | None, shared: bool) -> tuple[str, int]:
    """Choose where to listen. In a shared pool that listens, that is on the pool's own network."""
    if listen:
        host, port = parse_address(f"127.0.0.1:{listen}" if listen.isdigit() else listen, "--listen")
        return host, port if listen.endswith(str(port)) and (listen.isdigit() or ":" in listen) else 0
    if shared and (address := pool.request("GET", "/v1/overview", {"limit": 0})["controller"]["address"]):
        far = parse_address(address, "the pool's address")
        family = socket.AF_INET6 if ":" in far[0] else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(far)  # which sends nothing, but picks the route
            return probe.getsockname()[0], 0
    return "127.0.0.1", 0
