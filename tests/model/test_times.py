"""Points in time as people write them."""

import datetime
import time

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.times import format_time, parse_time

NOW = 1772622000.0  # Wednesday 2026-03-04 12:00 in the zone below


@pytest.fixture(autouse=True)
def central_europe(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("written", "coming", "gone"),
    [
        ("2026-03-06 09:00", "2026-03-06 09:00", None),
        (" 2026-3-6T9:00:30 ", "2026-03-06 09:00:30", None),
        ("2026-03-06T09:00:00.250Z", "2026-03-06 10:00", None),
        ("2026-03-06 09:00 -05:00", "2026-03-06 15:00", None),
        ("2026-03-06", "2026-03-06 00:00", None),
        ("17:30", "2026-03-04 17:30", "2026-03-03 17:30"),
        ("09:00", "2026-03-05 09:00", "2026-03-04 09:00"),
        ("Friday  09:00", "2026-03-06 09:00", "2026-02-27 09:00"),
        ("wed", "2026-03-11 00:00", "2026-03-04 00:00"),
        ("wednesday 13:00", "2026-03-04 13:00", "2026-02-25 13:00"),
        ("tomorrow 08:00", "2026-03-05 08:00", None),
        ("yesterday", "2026-03-03 00:00", None),
        ("now", "2026-03-04 12:00", None),
        ("+2h", "2026-03-04 14:00", None),
        ("-1d", "2026-03-03 12:00", None),
        (NOW + 60, "2026-03-04 12:01", None),
        (datetime.timedelta(minutes=5), "2026-03-04 12:05", None),
        (datetime.date(2026, 7, 1), "2026-07-01 00:00", None),
        (datetime.datetime(2026, 7, 1, 8, tzinfo=datetime.UTC), "2026-07-01 10:00", None),
    ],
)
def test_each_form(written, coming, gone):
    assert format_time(parse_time(written, "--at", NOW)) == coming
    assert format_time(parse_time(written, "--at", NOW, past=True)) == (gone or coming)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("17:00", "2026-03-06 17:00"),
        ("08:00", "2026-03-07 08:00"),
        ("thursday", "2026-03-12 00:00"),
        ("friday 08:00", "2026-03-06 08:00"),
        ("+1h", "2026-03-04 13:00"),
    ],
)
def test_the_end_of_a_span_counts_from_its_start(written, meant):
    start = parse_time("friday 09:00", "--from", NOW)
    assert format_time(parse_time(written, "--until", NOW, after=start)) == meant


def test_a_weekday_keeps_its_hour_when_the_clocks_change():
    saturday = parse_time("2026-03-28 12:00", "--at")
    assert parse_time("sunday 12:00", "--at", saturday) - saturday == 23 * 3600


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("", "write it like"),
        ("soon", "write it like"),
        ("03/06/2026", "write it like"),
        (True, "write it like"),
        ("2h", r"did you mean \+2h"),
        ("+2", "has no unit"),
        ("2026-02-30", "day "),
        ("25:00", "hour must be"),
        ("2026-03-29 02:30", "clocks go forward"),
        ("9999-01-01", "1970 and 2200"),
        (float("nan"), "1970 and 2200"),
        (10**400, "1970 and 2200"),
    ],
)
def test_refusals_name_the_cause(written, said):
    with pytest.raises(BadRequest, match=f"^--at .*{said}"):
        parse_time(written, "--at", NOW)


def test_a_time_with_its_zone_reads_back():
    assert format_time(NOW, zone=True) == "2026-03-04 12:00 +01:00"
    assert parse_time(format_time(NOW + 7, zone=True), "--at") == NOW + 7
