"""Pages of a listing, and of a search, which joins the jobs in memory to those in the store."""

import sqlite3

from msgspec import msgpack

import hirsel
from hirsel.controller.store.migrations import _MIGRATIONS, migrate


def test_pages_in_any_order_hold_each_matching_job_once(home):
    home.hirsel("up", "--cpus", "1")
    with hirsel.connect(home.path) as pool:
        pool.wait(
            [
                pool.submit([word], name=name)
                for word, name in (("true", "Straße"), ("false", "100%"), ("true", "b"))
            ]
        )
        home.until(pool.submit(["sleep", "600"], name="STRASSE", array="1-2").id, "running")
        pool.submit(["true"], name="a")

        def found(**fields):
            pages = [
                pool.request("GET", "/v1/search", fields | {"offset": at, "limit": 2}) for at in (0, 2, 4)
            ]
            ids = "".join(job["id"] for page in pages for job in page["jobs"])
            assert {page["total"] for page in pages} == {len(ids)}
            return ids

        assert (found(), found(descending=True), found(sort="user")) == ("12345", "54321", "12345")
        assert (found(sort="name"), found(sort="name", descending=True)) == ("25314", "41352")
        assert found(sort="state") == "45213" and found(sort="time")[0] == "5"
        assert (found(text="strasse"), found(text="%"), found(text="3"), found(user="' OR 1 --")) == (
            "14",
            "2",
            "3",
            "",
        )
        assert (found(text=" SSE \t stra"), found(text="stra b")) == ("14", "")
        assert [found(state=state) for state in ("unfinished", "queued", "running", "failed")] == [
            "45",
            "45",
            "4",
            "2",
        ]


def test_a_listing_in_small_pages_holds_each_job_once(home, monkeypatch):
    monkeypatch.setattr("hirsel.client.jobs._JOBS_A_PAGE", 2)
    home.hirsel("up")
    with hirsel.connect(home.path) as pool:
        ids = [pool.submit(["true"], begin="+1d").id for _ in range(5)]

        assert pool.request("GET", "/v1/jobs", {"limit": 2})["next"] == 2
        assert [job.id for job in pool.jobs()] == [job.id for job in pool.jobs(all=True)] == ids


def test_an_upgraded_store_sorts_retried_jobs_by_their_last_attempt():
    sql = sqlite3.connect(":memory:")
    sql.create_function("field", -1, lambda *_: None)
    sql.create_function("casefold", 1, str.casefold)
    sql.executescript("".join(_MIGRATIONS[:4]))
    retried = msgpack.encode({"attempts": [{"started_at": 1.0}, {"started_at": 4.0, "ended_at": 6.0}]})
    for id, (spec, task) in enumerate([({}, retried), ({"array": [[0, 2, 1]]}, retried), ({}, b"\xc1")]):
        row = id, msgpack.encode({"spec": spec})
        sql.execute("INSERT INTO jobs VALUES (?, 'failed', 9, 0, 0, 1, 0, ?, 'ada', 'fit', 1)", row)
        sql.execute("INSERT INTO tasks VALUES (?, 0, 'failed', ?)", (id, task))

    migrate(sql, 4)

    assert sql.execute("SELECT started_at, run_seconds FROM jobs ORDER BY id").fetchall() == [
        (1, 2),
        (1, 8),
        (1, 8),
    ]
    sql.close()
