"""What owners and administrators are told, and what is kept from others."""

import json
import time

import pytest

from hirsel.controller.notifications.alerts import LOST_AFTER, problems_of
from hirsel.model.disk_use import ShortDisk
from hirsel.model.gpus.cards import Survey
from hirsel.model.jobs.notify import without_url
from hirsel.model.messages import Reading
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of, submitted
from rigs.mailboxes import webhook
from rigs.pools import PYTHON, eventually

EAT = "import sys, time; print('loading', file=sys.stderr); a = b'x' * (80 << 20); time.sleep(600)"


def problems(pool):
    return list(dict(problems_of(pool.core.state, None)).values())


def test_a_node_that_was_stopped_or_emptied_on_purpose_is_not_lost():
    pool = pool_of(node("busy"), node("drained"), node("stopped"))
    pool.handle(submitted(1, on="busy"))
    pool.run(1)
    pool.drain("busy")
    pool.drain("drained", at=10, until=100)
    pool.report("stopped", Reading(Survey(()), leaving=True))
    pool.wait(10)

    for name in pool.nodes:
        pool.handle(events.Left(name))
    pool.wait(LOST_AFTER)
    assert problems(pool) == ["Node busy is lost"]

    pool.wait(100)
    assert problems(pool) == ["Node busy is lost", "Node drained is lost"]


def test_a_disk_is_reported_when_it_is_short_and_when_it_is_full():
    pool = pool_of(node())
    short, full = (ShortDisk("/scratch", 1, gib(9), 2**20, problem) for problem in (None, "it is full"))

    pool.report("n1", Reading(Survey(()), short_disks=(short,)))
    assert problems(pool) == ["On node n1, the disk of /scratch is short of room: 1 MiB free"]
    pool.report("n1", Reading(Survey(()), short_disks=(full,), disk_problem=str(full)))
    assert problems(pool) == ["Node n1 takes no jobs: it is full"]


@pytest.mark.parametrize(
    ("url", "said", "shown"),
    [
        ("ntfys://Our-Topic", "to topic 'our-topic': error=500.", "to topic '(hidden)': error=500."),
        ("mailto://ada:p%28w@example.org", "ada@example.org gave p(w", "(hidden)@(hidden) gave (hidden)"),
        ("dbus://", "it failed", "it failed"),
    ],
)
def test_no_part_of_a_url_is_quoted(url, said, shown):
    assert without_url(said, url) == shown


def test_a_job_that_is_stopped_for_ram_is_explained_and_its_url_is_nowhere(home, tmp_path):
    home.hirsel("up", "--mem", "50MB")
    with webhook() as hook:
        url = f"ntfy://127.0.0.1:{hook.server_port}/s3cret?mode=private"
        hook.status = 500
        job = home.submit("--notify", url, "--begin", "+1s", "--mem", "10MB", PYTHON, "-S", "-c", EAT)
        (why_unsent,) = eventually(lambda: home.show(job)["notify"]["problems"])
        hook.status = 200
        message = hook.about(f"job {job} ")["message"]

    reason = home.show(job)["reason"]
    assert "ran short of RAM (its jobs passed the 50 MiB that it offers)" in reason
    assert reason in message and "Its last lines:\nloading\n" in message
    assert "500" in why_unsent
    home.hirsel("backup", str(tmp_path / "pool.zip"))
    home.hirsel("prune", job)
    audit = home.hirsel("audit", "--json").stdout
    assert {(x["route"], x["target"]) for x in json.loads(audit)} == {
        ("/v1/backup", None),
        ("/v1/jobs/{job}/prune", job),
    }
    assert "s3cret" not in why_unsent + audit + home.log()

    begin = time.time() + 2
    later = home.submit("--begin", "+2s", "true")
    assert "no job remains" in home.hirsel("up", "--until-idle").stderr and time.time() > begin
    home.hirsel("up")
    assert home.show(later)["state"] == "succeeded"
