"""Quotas, administrators' decisions, the audit log and usage, with real users."""

import contextlib
import csv
import json
import os
import sqlite3

from rigs.pools import eventually
from rigs.team import UIDS

SLEEP = ("sleep", "600")


def rewrite(path, old, new):
    text = path.read_text()
    assert old in text
    with path.open("r+") as file:  # it is bind-mounted, and must never be seen empty
        file.write(text.replace(old, new))
        file.truncate()


def answering(home, answer, *words):
    """Run a command whose standard input is a terminal."""
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, answer)
        return home.hirsel(*words, stdin=terminal, status=None)
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_quotas_follow_a_unix_group_and_usage_counts_leases(team):
    root = team.start("--simulate", "t4:4", config="[quotas.default]\ngpus = 2")
    alice, bob = team.user("alice"), team.user("bob")
    first = alice.submit("--gpu", "1", *SLEEP)

    assert "together may hold 1 GPU" in root.hirsel("quota", "set", "@lab", "--gpus", "1").stderr
    second, bobs = alice.submit("--gpu", "1", *SLEEP), bob.submit("--gpu", "1", *SLEEP)
    bob.until(bobs, "running")
    assert "the quota of @lab, which is 1 GPU" in alice.show(second)["reason"]
    rewrite(team.folder / "a.group", ":alice\n", ":bob\n")
    alice.until(second, "running")
    assert "more than the quota of @lab" in bob.refused("submit", "--gpu", "2", "true")

    root.hirsel("quota", "set", "alice", "--cpus", "8", "--mem", "1GB")
    kept = root.json("quota", "set", "alice", "--offering", "gpu=1", "--cpus", "none")
    assert [kept[key] for key in ("gpus", "cpus", "memory_bytes", "offerings")] == [
        2,
        None,
        2**30,
        {"gpu": 1},
    ]
    assert (
        "no user 'alcie'; did you mean alice?" in root.hirsel("quota", "set", "alcie", "--gpus", "1").stderr
    )
    assert "no group 'labs'; did you mean @lab?" in root.hirsel("quota", "set", "@labs", "--gpus", "1").stderr

    root.hirsel("lease", "--offering", "gpu", "--holder", "=alice")
    rows = list(csv.DictReader(bob.hirsel("usage", "--since", "yesterday", "--csv").stdout.splitlines()))
    held = {(row["user"], row["kind"], float(row["gpus_now"])) for row in rows if float(row["gpu_hours"])}
    assert held == {("alice", "user", 2), ("bob", "user", 1), ("lease:=alice", "lease", 1)}
    assert bob.json("usage", "--since", "2020-01-01", "--until", "yesterday")["users"] == []
    assert alice.show(first)["attempt"] == 1


def test_an_administrators_word_holds_and_is_recorded(team):
    root = team.start()
    alice, bob, admin = map(team.user, ("alice", "bob", "admin"))
    bobs, waiting = bob.submit("--cpus", "16", *SLEEP), alice.submit(*SLEEP, env={"KEY": "hush"})
    token = alice.json("token", "create")

    admin.hirsel("hold", waiting)
    admin.hirsel("update", waiting, "--time", "1h", "--priority", "-3")
    for words in (("resume",), ("update", "--time", "2h"), ("update", "--priority", "0")):
        assert "only an administrator can" in alice.refused(*words, waiting)
    assert "only the pool's administrators" in alice.refused("cancel", "--user", "bob")
    declined = answering(admin, b"\n", "cancel", "--all")
    assert declined.returncode == 1 and "cancel 2 jobs (1 of bob, 1 of alice)? [y/N]" in declined.stderr
    assert answering(alice, b"", "cancel", "--all").stderr == ""
    assert [job["id"] for job in root.json("jobs")] == [bobs]

    queued = bob.submit("true")
    admin.hirsel("user", "suspend", "bob", "--reason", "mining")
    root.hirsel("down", "--keep-jobs")
    root.hirsel("up")
    assert "suspended from this pool by admin: mining" in bob.refused("submit", "true")
    bob.hirsel("cancel", bobs)
    assert bob.ended(bobs)["state"] == "cancelled"
    assert alice.show(queued)["reason"] == "the user bob is suspended"
    admin.hirsel("cancel", "--user", "bob")
    admin.hirsel("user", "resume", "bob")
    assert "only an administrator can retry it" in bob.refused("retry", queued)
    alice.hirsel("retry", waiting, env={"HIRSEL_TOKEN": token["token"]})
    assert answering(admin, b"y\n", "cancel", "--all").returncode == 0
    assert root.ended(waiting)["state"] == "cancelled" and root.json("jobs") == []

    entries = admin.json("audit")
    assert [(each["user"], each["action"], each["target"]) for each in entries] == [
        ("alice", "Make a token", token["id"]),
        ("admin", "Keep a job from starting", waiting),
        ("admin", "Change a job", waiting),
        ("alice", "Cancel a job or a task", waiting),
        ("admin", "Suspend a user", "bob"),
        ("root", "Stop the pool", None),
        ("bob", "Cancel a job or a task", bobs),
        ("admin", "Cancel a job or a task", queued),
        ("admin", "Resume a user", "bob"),
        ("alice", "Run a job again", waiting),
        ("admin", "Cancel a job or a task", waiting),
    ]
    assert (entries[2]["fields"], entries[2]["owner"]) == ({"time": "1h", "priority": "-3"}, "alice")
    assert entries[-2]["token"] == token["id"] and token["token"] not in json.dumps(entries)
    shown = admin.hirsel("audit", "--user", "admin", "--target", waiting, "--since", "1h", "--limit", "2")
    assert f'{waiting} of alice  time="1h"' in shown.stdout and "--limit shows more" in shown.stderr
    assert "only the pool's administrators" in alice.refused("audit")


def test_a_removed_user_starts_nothing_and_their_logs_can_be_read_and_pruned(team):
    root = team.start()
    team.join("b", "--cpus", "2")
    alice, account = team.user("alice"), f"alice:x:{UIDS['alice']}:"
    bearer = {"HIRSEL_TOKEN": alice.json("token", "create")["token"]}
    running = alice.submit("--on", "a", "--cpus", "16", "sh", "-c", "echo hers; exec sleep 600")
    there, queued = alice.submit("--on", "b", *SLEEP), alice.submit("--on", "a", "true")
    eventually(lambda: alice.logs(running))
    alice.until(there, "running")

    rewrite(team.folder / "b.passwd", account, "carol:x:61009:")  # her keeper there lives on
    assert "the user 'alice' is unknown there" in alice.hirsel("run", "--on", "b", "true", status=126).stderr
    rewrite(team.folder / "a.passwd", account, "carol:x:61009:")
    eventually(lambda: root.show(queued)["reason"] == "the user alice no longer has an account")

    assert "no longer has an account" in team.user("bob").refused("submit", "true", env=bearer)
    root.hirsel("cancel", running)
    root.ended(running)
    root.hirsel("down", "--keep-jobs")
    with contextlib.closing(sqlite3.connect(root.path / "pool.db")) as store, store:
        store.execute("DELETE FROM users")  # as a store of the release has none
    root.hirsel("up")
    assert root.show(queued)["state"] == "queued" and root.logs(running) == "hers\n"
    assert {each["user"]: each["state"] for each in root.json("user", "list")}["alice"] == "removed"
    find = (
        "sh",
        "-c",
        f"ls -d /var/lib/hirsel-users/*/alice/logs/{running}*",
    )
    root.execute(*find)
    root.hirsel("prune", "--older-than", "0")
    eventually(lambda: root.execute(*find, status=None).returncode)

    rewrite(team.folder / "a.passwd", "carol:x:61009:", "alice:x:61009:")  # someone else of the same name
    assert "not valid" in team.user("bob").refused("jobs", env=bearer)
