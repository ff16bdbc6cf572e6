"""Real pools whose nodes offer little RAM, so that jobs can make them short without harm to this machine."""

import re
import signal
from pathlib import Path

from hirsel.model.units import MIB
from rigs.pools import PYTHON, alive, eventually, kill

EAT = (PYTHON, "-S", "-c", (Path(__file__).with_name("programs") / "eat.py").read_text())
QUICK = '[node]\nprobe_every = "0.3s"\n'


def live(home, job, check=bool):
    return eventually(lambda: (view := home.show(job))["live"] and check(view["live"]) and view)


def test_in_a_shared_pool_the_job_that_eats_the_ram_is_stopped_alone_and_its_owner_is_told(team):
    root = team.start("--mem", "600MB")
    alice, bob = team.user("alice"), team.user("bob")
    others = [
        bob.submit("--mem", "400MB", *EAT, "300"),  # the largest, and within its request
        bob.submit("--mem", "10MB", *EAT, "30"),
        alice.submit("sleep", "600"),
    ]
    live(alice, others[0], lambda use: use["ram_bytes"] > 300 * MIB)
    warned = eventually(lambda: bob.show(others[1])["warnings"])

    told = alice.hirsel("run", "--mem", "50MB", *EAT, "400", status=None)

    assert told.returncode == 128 + signal.SIGTERM
    assert re.search(r"node a ran short of RAM.*it used [0-9.]+ MiB, and asked for 50 MiB", told.stderr)
    assert alice.show("4")["state"] == "failed" and alice.show("4")["usage"]["peak_ram_bytes"] > 200 * MIB
    assert bob.show("4")["reason"] is None
    assert "went over its --mem of 10 MiB" in warned[0]
    eventually(lambda: {job["id"] for job in root.node()["jobs"]} == set(others))
    assert [(job["state"], job["reason"]) for job in root.json("jobs")] == [("running", None)] * 3
    assert not bob.show(others[0])["warnings"] and not alice.show(others[2])["warnings"]


def test_live_use_counts_shared_pages_once_and_no_page_cache_and_shows_everywhere(home):
    home.configure(QUICK)
    home.hirsel("up", "--cpus", "8")
    loaders = [home.submit("--mem", "100MB", *EAT, "60", "fork", way) for way in ("cache", "shared")]
    orphans = home.submit("--array", "0-1", "sh", "-c", "(env -i setsid sleep 600 &); exec sleep 600")
    busy = home.submit("--mem", "1KB", "sh", "-c", "while :; do :; done")

    assert live(home, busy, lambda use: use["cpus"])["live"]["cpus"] < 1.2
    assert re.search(r"\bsh .* [0-9]+% +1 +over its --mem of 1 KiB", home.hirsel("status").stdout)
    home.hirsel("cancel", busy)
    for job in loaders:
        eventually(lambda: home.logs(job).count("ready") == 5)  # noqa: B023
        view = live(home, job, lambda use: use["processes"] == 5 and use["ram_bytes"] > 60 * MIB)
        assert view["usage"]["peak_ram_bytes"] < 90 * MIB and not view["warnings"]
    live(home, orphans, lambda use: use["processes"] == 4)
    assert home.show(f"{orphans}.1")["live"]["processes"] == 2
    assert re.search(r"RAM +CPU +PROCS.*\n1 .* [0-9.]+ MiB +[0-9]+% +5\b", home.hirsel("jobs").stdout)
    assert re.search(
        r"uses now +[0-9.]+ MiB of RAM, [0-9]+% CPU, 5 processes", home.hirsel("show", "1").stdout
    )
    assert home.ended(busy)["live"] is None


def test_stop_enforces_the_request_even_of_a_job_from_before_a_restart_and_warn_never_does(home):
    home.configure(f'{QUICK}mem_overrun = "warn"\nmem = "50MB"\n')
    home.hirsel("up", "--cpus", "8")
    over, plain = (
        home.submit("--mem", "20MB", "--grace", "1s", *EAT, "60", "stubborn"),
        home.submit(*EAT, "30"),
    )
    live(home, over, lambda use: use["ram_bytes"] > 60 * MIB)
    later = home.submit("sleep", "600")
    live(home, later)
    assert (
        home.show(over)["reason"] is None and home.show(over)["warnings"] and "asked" not in home.logs(over)
    )

    home.configure(f'{QUICK}mem_overrun = "stop"\n')
    home.hirsel("down", "--keep-jobs")
    home.hirsel("up")

    ended = home.ended(over)
    assert re.search(r"over its --mem.*its peak was 6[0-9.]+ MiB, and it asked for 20 MiB", ended["reason"])
    assert ended["exit_code"] == 128 + signal.SIGKILL and "asked to stop" in home.logs(over)
    assert live(home, plain)["state"] == "running"


def test_a_node_protects_itself_while_the_controller_is_away(home, new_home, gate):
    home.configure(QUICK)
    home.hirsel("up", "--listen", "127.0.0.1:0")
    node = new_home()
    node.configure(QUICK)
    node.hirsel("join", home.hirsel("invite").stdout.strip(), "--name", "far", "--mem", "100MB")
    job = home.submit("--on", "far", "sh", "-c", f'{gate.shell}; exec "$@"', "sh", *EAT, "200")
    pid = live(home, job)["ranks"][0]["pid"]
    kill(home.controller_pid())

    gate.open()

    eventually(lambda: not alive(pid))
    home.hirsel("up")
    assert re.search(r"node far ran short of RAM.*and asked for none", home.ended(job)["reason"])
