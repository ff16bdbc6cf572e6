"""Real users book the cards of a shared pool."""

import pytest

from rigs.pools import eventually

SAVING = 'trap "echo saved; exit" TERM; echo under way; sleep 600 & wait'
STUBBORN = 'trap "" TERM; echo under way; sleep 600'


@pytest.mark.timeout(300)
def test_booked_cards_are_free_on_time_though_the_queue_is_full_of_preemptible_work(team):
    root = team.start("--simulate", "t4:3")
    alice, bob = team.user("alice"), team.user("bob")
    filler = ("--gpu", "1", "--preemptible", "--grace", "5s")
    jobs = [alice.submit(*filler, "sh", "-c", script) for script in (SAVING, STUBBORN)]
    alice.submit("--gpu", "1", "sleep", "600")
    for job in jobs:
        eventually(lambda job=job: "under way" in alice.logs(job))
    alice.submit(*filler, "--array", "0-99", "sleep", "600")

    assert "only administrators" in bob.refused("reserve", "--gpu", "2", "--until", "+1h")
    assert "has no time limit" in root.refused("reserve", "--gpu", "3", "--from", "+1h", "--until", "+2h")
    booking = root.json("reserve", "--gpu", "2", "--from", "+15s", "--until", "+1h", "--user", "bob")
    booked = bob.submit("--reservation", booking["id"], "--gpu", "2", "true")
    assert "not for alice" in alice.refused("submit", "--reservation", booking["id"], "true")
    assert "was made by root" in bob.refused("unreserve", booking["id"])
    ended = bob.ended(booked)

    assert ended["state"] == "succeeded" and 0 <= ended["started_at"] - booking["from"] < 60
    assert {gpu["uuid"] for gpu in ended["ranks"][0]["gpus"]} == {card["uuid"] for card in booking["cards"]}
    for job in map(alice.show, jobs):
        (attempt,) = job["attempts"]
        assert attempt["reason"] == f"it was preempted for reservation {booking['id']}"
        assert attempt["ended_at"] <= ended["started_at"]
        assert job["state"] == "queued" and f"reservation {booking['id']} has cards" in job["reason"]
    assert "saved" in alice.logs(jobs[0])
    root.hirsel("unreserve", booking["id"])
    alice.until(jobs[0], "running", attempt=2)


def test_users_book_within_limits_and_plans_outlast_a_restart(team):
    root = team.start("--simulate", "t4:2", config="allow_reservations = true\nmax_reserved_gpus = 1")
    alice, bob = team.user("alice"), team.user("bob", env={"TZ": "JST-9"})
    span = ("--from", "2099-03-06 09:00", "--until", "17:00")

    assert "a user may have 1" in bob.refused("reserve", "--gpu", "2", *span)
    assert bob.hirsel("reserve", "--gpu", "1", *span, "--user", "@lab").stdout == "R1\n"
    job = alice.submit("--reservation", "R1", "--gpu", "1", "true")
    refusal = root.refused("reserve", "--gpu", "2", *span, env={"TZ": "JST-9"})
    assert "The earliest time that would do is 2099-03-06 17:00." in refusal
    root.hirsel("node", "drain", "a", "--at", "2099-01-01 08:00 UTC", "--reason", "new fans")
    root.hirsel("down", "--keep-jobs")
    root.hirsel("up")

    (booking,) = alice.json("reservations")
    assert (booking["from"], booking["until"] - booking["from"]) == (4076438400, 8 * 3600)
    assert "will be drained" in booking["problem"]
    assert alice.show(job)["reason"].startswith("reservation R1 starts at 2099-03-0")
    assert "maintenance from 2099-01-01 17:00: new fans" in bob.hirsel("status").stdout
    bob.hirsel("unreserve", "R1")
    assert "(new fans)" in alice.show(job)["reason"]
    root.hirsel("node", "resume", "a")
    assert alice.ended(job)["state"] == "succeeded"
    assert bob.hirsel("reserve", "--gpu", "1", *span).stdout == "R2\n"
