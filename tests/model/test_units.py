import math

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.units import (
    GIB,
    MIB,
    format_apart,
    format_cpus,
    format_duration,
    format_size,
    parse_cpus,
    parse_duration,
    parse_integer,
    parse_size,
)


@pytest.mark.parametrize("text", ["10G", "10GB", "10gb", "10 GiB", "10Gi", " 10.0g ", "10240M", "10\xa0GB"])
def test_sizes_are_binary_however_they_are_spelled(text):
    assert parse_size(text, "--mem") == 10 * 2**30


@pytest.mark.parametrize(
    ("value", "size"), [("1.5GB", 3 * 2**29), (".5k", 512), ("0", 0), ("7b", 7), (4096, 4096), ("2T", 2**41)]
)
def test_sizes(value, size):
    assert parse_size(value, "--mem") == size


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("10", "has no unit; did you mean 10GB or 10MB?"),
        ("10gigs", "has an unknown unit; did you mean 10GB?"),
        ("10MBs", "did you mean 10MB?"),
        ("1,5GB", "is not a size"),
        ("-1GB", "is not a size"),
        ("1e3GB", "is not a size"),
        ("", "is not a size"),
        (True, "is not a size"),
        ("9" * 5000 + "GB", "is not a size"),
        ("2000PB", "is not between 0 and 1024 PiB"),
        (-1, "is not between"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_size_is_named(value, message):
    with pytest.raises(BadRequest, match=r"^--mem '") as refusal:
        parse_size(value, "--mem")

    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("90s", 90),
        ("5m", 300),
        ("1h30m", 5400),
        ("1 Hour 30 mins", 5400),
        ("1.5h", 5400),
        ("2d", 172_800),
        ("250ms", 0.25),
        ("01:30:00", 5400),
        ("100:00:00", 360_000),
        ("1-12:00:00", 129_600),
        ("0", 0),
        (2.5, 2.5),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value, "--time") == seconds


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("30", "has no unit; did you mean 30s, 30m or 30h?"),
        ("1:30", "is ambiguous; did you mean 1h30m or 1m30s?"),
        ("1mo", "did you mean 30d?"),
        ("3 months", "did you mean 90d?"),
        ("2y", "did you mean 730d?"),
        ("1wk", "did you mean 1weeks?"),
        ("500millis", "did you mean 500ms?"),
        ("1000x", "the units are ms, s, m, h, d and w"),
        ("2huors", "has an unknown unit; did you mean 2hours?"),
        ("1h30", "is not a duration"),
        ("1:60:00", "is not a duration"),
        ("-5m", "is not a duration"),
        (True, "is not a duration"),
        ("1s" * 1000, "is not a duration"),
        ("9999d", "is not between 0 and 10 years"),
        (math.nan, "is not between"),
        (10**400, "is not between"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_duration_is_named(value, message):
    with pytest.raises(BadRequest, match=r"^--time '") as refusal:
        parse_duration(value, "--time")

    assert message in str(refusal.value)


@pytest.mark.parametrize(("value", "millicpus"), [(2, 2000), ("0.5", 500), (0.001, 1), ("1.001", 1001)])
def test_cpus_are_counted_in_thousandths(value, millicpus):
    assert parse_cpus(value, "--cpus") == millicpus


@pytest.mark.parametrize("value", [0, "0.0001", -1, "nan", "inf", "two", True, 10**7])
def test_wrong_cpus_are_refused(value):
    with pytest.raises(BadRequest, match="is not a number of CPUs"):
        parse_cpus(value, "--cpus")


@pytest.mark.parametrize("value", [-1, 11, "1.0", "", True, "\N{SUPERSCRIPT TWO}"])
def test_a_wrong_integer_is_told_its_bounds(value):
    with pytest.raises(BadRequest, match="is not a whole number from 0 to 10"):
        parse_integer(value, "--retries", 0, 10)


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (512 * MIB, "512 MiB"), (10 * GIB, "10 GiB"), (81100 * MIB, "79.2 GiB")]
)
def test_sizes_are_shown_in_the_largest_unit(size, text):
    assert format_size(size) == text


def test_sizes_that_are_compared_never_look_equal():
    assert format_apart(8 * GIB, 4 * GIB) == ("8 GiB", "4 GiB")
    assert format_apart(8 * GIB + MIB, 8 * GIB) == ("8,193 MiB", "8,192 MiB")
    assert format_apart(MIB + 1, MIB) == ("1,048,577 bytes", "1,048,576 bytes")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0s"), (0.5, "0.5s"), (45, "45s"), (59.7, "1m"), (5400, "1h30m"), (7200, "2h"), (183_659, "2d3h")],
)
def test_durations_are_shown_in_two_units(seconds, text):
    assert format_duration(seconds) == text


def test_cpus_are_shown_as_they_were_asked_for():
    assert [format_cpus(count) for count in (1000, 500, 128_000)] == ["1 CPU", "0.5 CPUs", "128 CPUs"]
