"""This module converts sizes, durations and CPU counts between people's writing and the pool's numbers.

Sizes are binary, as on a card's label, and are counted in bytes. CPUs are counted in thousandths.
"""

from __future__ import annotations

import re

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
MAX_SIZE = 2**60
MAX_SECONDS = 10 * 366 * 86400
MAX_CPUS = 1_000_000

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE_UNITS = {"b": 1} | {
    letter + suffix: 1024**power
    for power, letter in enumerate("kmgtp", start=1)
    for suffix in ("", "b", "i", "ib")
}
_TIME_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(value: object, what: str) -> int:
    """Return the bytes in `10G`, `10GB`, `10 GiB` or `10Gi`. An `int` is a number of bytes."""
    if type(value) is int:
        size = value
    else:
        match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", str(value).strip().lower())
        if not match:
            raise BadRequest(f"{what} {quoted(value)} is not a size; write it like 10GB, 1.5GB or 512MB")
        number, unit = match.groups()
        if not unit and float(number):
            raise BadRequest(f"{what} {quoted(value)} has no unit; did you mean {number}GB or {number}MB?")
        if unit and unit not in _SIZE_UNITS:
            near = f"{unit[0].upper()}B" if unit[0] in "kmgt" else "GB"
            raise BadRequest(f"{what} {quoted(value)} has an unknown unit; did you mean {number}{near}?")
        whole, _, decimals = number.partition(".")
        size = int(whole + decimals) * _SIZE_UNITS.get(unit, 1) // 10 ** len(decimals)
    if not 0 <= size <= MAX_SIZE:
        raise BadRequest(f"{what} {quoted(value)} is not between 0 and 1024 PiB")
    return size


def parse_duration(value: object, what: str) -> float:
    """Return the seconds in `90s`, `1h30m`, `2d`, `01:30:00` or `1-12:00:00`. A number is seconds."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        seconds = _seconds_in(str(value).strip().lower(), f"{what} {quoted(value)}")
    if not 0 <= seconds <= MAX_SECONDS:
        raise BadRequest(f"{what} {quoted(value)} is not between 0 and 10 years")
    return float(seconds)


def _seconds_in(text: str, named: str) -> float:
    if match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    # Slurm reads `30` as minutes and `1:30` as 90 seconds, where other tools do not: never guess.
    if match := re.fullmatch(r"([0-9]+):([0-9]+)", text):
        first, second = match.groups()
        raise BadRequest(f"{named} is ambiguous; did you mean {first}h{second}m or {first}m{second}s?")
    if re.fullmatch(_NUMBER, text):
        if float(text) == 0:
            return 0
        raise BadRequest(f"{named} has no unit; did you mean {text}s, {text}m or {text}h?")
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    if len(text) > 100 or not re.fullmatch(f"(?:{part})+", text):
        raise BadRequest(f"{named} is not a duration; write it like 90s, 1h30m, 2d or 01:30:00")
    total = 0.0
    for number, unit in re.findall(part, text):
        if unit not in _TIME_UNITS:
            raise BadRequest(f"{named} has an unknown unit{_unit_advice(number, unit)}")
        total += float(number) * _TIME_UNITS[unit]
    return total


def _unit_advice(number: str, unit: str) -> str:
    """Suggest a duration of the length that was meant, and never one that is merely spelt alike."""
    for pattern, days in ((r"mo.*|mn?th.*", 30), (r"y.*", 365)):
        if re.fullmatch(pattern, unit):
            return f", as months and years differ in length; did you mean {float(number) * days:g}d?"
    starts = {"mil": "ms", "mse": "ms", "min": "mins", "mn": "mins", "s": "secs", "h": "hours", "d": "days"}
    for start, name in (starts | {"w": "weeks"}).items():
        if unit.startswith(start):
            return f"; did you mean {number}{name}?"
    return "; the units are ms, s, m, h, d and w"


def parse_cpus(value: object, what: str) -> int:
    """Return the thousandths of a CPU in `2` or `0.5`."""
    text = str(value).strip()
    if not re.fullmatch(_NUMBER, text) or not 0.001 <= float(text) <= MAX_CPUS:
        raise BadRequest(
            f"{what} {quoted(value)} is not a number of CPUs from 0.001 to {MAX_CPUS:,}, such as 4 or 0.5"
        )
    return round(float(text) * 1000)


def parse_integer(value: object, what: str, lowest: int, highest: int) -> int:
    """Parse a whole number within bounds."""
    text = str(value).strip()
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text) or not lowest <= int(text) <= highest:
        raise BadRequest(f"{what} {quoted(value)} is not a whole number from {lowest:,} to {highest:,}")
    return int(text)


def format_size(size: int) -> str:
    """Write a size as in `79.2 GiB`, `10 GiB`, `512 MiB`."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size} B"


def format_apart(first: int, second: int) -> tuple[str, str]:
    """Write two sizes that a message compares, exact enough that they do not look equal."""
    for show in (format_size, lambda size: f"{size // MIB:,} MiB"):
        if show(first) != show(second):
            return show(first), show(second)
    return f"{first:,} bytes", f"{second:,} bytes"


def format_duration(seconds: float) -> str:
    """Write a duration in its two largest units: `2d3h`, `1h30m`, `45s`, `0.5s`."""
    if seconds < 10:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    whole = round(seconds)
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{names[0]}" + (f"{rest}{names[1]}" if rest else "")
    return f"{whole}s"


def format_cpus(millicpus: int) -> str:
    """Write a count as in `1 CPU` or `0.5 CPUs`."""
    return f"{millicpus / 1000:.10g} CPU" + ("" if millicpus == 1000 else "s")
