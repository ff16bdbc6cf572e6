"""The audit log's bounds and secrecy, and the periods that it and usage take."""

import asyncio
import datetime
import json
import math
from types import SimpleNamespace

import pytest

from hirsel.cli.csv_output import show_csv
from hirsel.controller.api import audit
from hirsel.controller.api.usage import hours_of
from hirsel.controller.store import audit_log
from hirsel.controller.store.audit_log import AuditEntry, AuditLog
from hirsel.controller.store.database import Database
from hirsel.model.errors import BadRequest, Unavailable
from hirsel.model.periods import parse_period, period_fields
from hirsel.model.routes import Access, Route
from hirsel.transport.http_server import Call, Caller

NOW = 1_800_000_000.0


@pytest.fixture
def database(tmp_path):
    database = Database(str(tmp_path / "pool.db"))
    yield database
    database.close()


def found(database, user=None, target=None):
    return [entry for _, entry in AuditLog(database).find(0, math.inf, user, target, 10**9, 100)]


def test_a_flood_pushes_out_only_its_own_kind(database, monkeypatch):
    monkeypatch.setattr(audit_log, "KEPT_OF_A_KIND", 3)
    cancel = "/v1/jobs/{job}/cancel"
    calls = [
        ("ada", "/v1/quotas/{user}", "1.x"),
        ("bob", cancel, "1.7"),
        *(("ada", cancel, str(n)) for n in range(8, 13)),
    ]
    for user, route, target in calls:
        AuditLog(database).add(AuditEntry(at=1, user=user, route=route, action="", target=target))

    assert [entry.target for entry in found(database)] == ["12", "11", "10", "1.7", "1.x"]
    assert [entry.user for entry in found(database, target="1")] == ["bob"]


def test_a_new_route_is_recorded_unless_it_refuses(database):
    route, controller = Route("POST", "/v1/things", "x.y", Access.USER, "Make a thing"), SimpleNamespace()
    controller.store = SimpleNamespace(database=database)
    controller.clock = SimpleNamespace(now=lambda: 1000.0)

    def serve(outcome):
        def handler(call):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        call = Call("", {"count": 2, "wait": 5}, None, Caller("ada", False, False))
        asyncio.run(audit.recorded(controller, route, handler, call))

    serve({"id": "T1", "token": "hush"})
    for error in (BadRequest("no"), Unavailable("the node is lost")):
        with pytest.raises(type(error)):
            serve(error)

    cut, made = found(database)
    assert audit.is_recorded(route) and not audit.is_recorded(route._replace(method="GET"))
    assert (made.action, made.target, made.fields, made.finished) == (
        "Make a thing",
        "T1",
        {"count": 2},
        True,
    )
    assert not cut.finished and "hush" not in repr(made)


def test_fields_hold_no_secret_and_are_bounded():
    secrets = {
        "token": "hush",
        "env": {"hush": "hush"},
        "command": ["hush"],
        "anything_new": "hush",
        "reason": "see https://me:hush@host/x and hirseltoken1" + "hush" * 20,
        "users": ["ada", {"deep": "hush"}],
    }
    kept = audit.without_secrets(secrets | {"time": "1h", "offerings": {"gpu": "1"}, "force": True})
    huge = {"users": ["x" * 999] * 999, "n": 10**999, "nan": math.nan} | {f"{n}" * 999: n for n in range(999)}

    assert "hush" not in json.dumps(kept) and kept["reason"] == "see (hidden) and (hidden)"
    assert (kept["time"], kept["offerings"], kept["force"]) == ("1h", {"gpu": "1"}, True)
    assert len(json.dumps(audit.without_secrets(huge), allow_nan=False)) < 8000


def test_a_period_takes_durations_times_and_dates():
    day = datetime.datetime(2026, 3, 6).timestamp()

    assert parse_period("30d", 3600, NOW) == (NOW - 30 * 86400, NOW - 3600)
    assert parse_period("2026-03-06", "-1h", NOW) == (day, NOW - 3600)
    assert parse_period(str(day), None, NOW) == (day, None)
    assert period_fields("01:30:00", datetime.date(2026, 3, 6)) == {"since": "01:30:00", "until": day}


@pytest.mark.parametrize(
    ("since", "until", "words"),
    [
        ("30", None, "has no unit"),
        ("30x", None, "unknown unit"),
        ("2026-02-30", None, "is not a time"),
        ("+2h", None, "must be in the past"),
        ("1d", "2d", "must be later than --since"),
    ],
)
def test_a_wrong_period_is_refused(since, until, words):
    with pytest.raises(BadRequest, match=words):
        parse_period(since, until, NOW)


def test_periods_that_follow_each_other_count_no_hour_twice():
    ends = [hour * 3600 for hour in (0.5, 24.5, 48, 99.2)]

    assert [hours_of(*ends[at : at + 2], now=ends[-1]) for at in range(3)] == [(0, 24), (24, 48), (48, 100)]
    assert hours_of(60, 120, now=ends[-1]) == (0, 1)


def test_names_stay_text_in_csv(capfd):
    show_csv(("user", "hours"), [(name, -1.5) for name in ("=1+1", "@lab", "007", "TRUE", 'a;"b\n', "zoë")])

    names = [line.removesuffix(",-1.5") for line in capfd.readouterr().out.splitlines()[1:]]
    assert names == ['"\'=1+1"', '"\'@lab"', '"\'007"', '"\'TRUE"', '"a;""b\\n"', '"zoë"']
