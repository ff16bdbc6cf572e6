"""This module parses `--notify` and `--notify-on`. A URL is a secret, so no error quotes one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.text import quoted

EVENTS = ("start", "long-wait", "end", "fail", "preempt", "idle")
"""`long-wait` is a start after a long wait, and `fail` is an end that is a failure."""
DEFAULT_EVENTS = ("long-wait", "end", "fail", "preempt", "idle")
LONG_WAIT_SECONDS = 600.0
MAX_URLS, MAX_URL_LENGTH = 8, 2048
_SPELLINGS = {"begin": "start", "failure": "fail", "failed": "fail", "preemption": "preempt"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9]{0,31})://.*")


def parse_urls(value: object, what: str) -> tuple[str, ...]:
    """Parse one Apprise URL or a list of them. `none` overrules a default."""
    given = value if isinstance(value, list | tuple) else [value]
    if len(given) > MAX_URLS:
        raise BadRequest(f"{what} has {len(given):,} URLs; the limit is {MAX_URLS}")
    urls = [url.strip() if isinstance(url, str) else "" for url in given]
    if [url.lower() for url in urls] == ["none"]:
        return ()
    for url in urls:
        if len(url) > MAX_URL_LENGTH:
            raise BadRequest(f"{what} has a URL of {len(url):,} characters; the limit is {MAX_URL_LENGTH:,}")
        if not url.isprintable() or not _URL.fullmatch(url):
            raise BadRequest(
                f"{what} needs an Apprise URL on one line, such as ntfys://TOPIC or "
                "mailto://USER:PASSWORD@example.org"
            )
    return tuple(dict.fromkeys(urls))


def service_of(url: str) -> str:
    """Return the part of a URL that is no secret, as in `mailto://`."""
    return url.partition("://")[0].lower() + "://"


def without_url(text: str, url: str) -> str:
    """Hide every part of the URL in the text. A topic or a token alone is enough to use most services."""
    rest = url.partition("://")[2]
    parts = {part for each in (rest, unquote(rest)) for part in re.split(r"[\s/:@?&=#,;]+", each) if part}
    known = "|".join(map(re.escape, sorted(parts, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)({known})(?!\w)", "(hidden)", text, flags=re.IGNORECASE) if parts else text


def parse_events(given: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the events that a job with these options tells of."""
    has_urls = bool(parse_urls(given.get("notify", ()), "--notify"))
    if (value := given.get("notify_on")) is None:
        return DEFAULT_EVENTS if has_urls else ()
    if not has_urls:
        raise BadRequest("--notify-on needs --notify URL, or a default for it in your config")
    chosen: set[str] = set()
    for item in value if isinstance(value, list | tuple) else [value]:
        for word in str(item).lower().replace("_", "-").split(",", 64):
            event = _SPELLINGS.get(word.strip(), word.strip())
            if event not in (*EVENTS, "all"):
                raise BadRequest(f"--notify-on {quoted(event)} is unknown{did_you_mean(event, EVENTS)}")
            chosen.update(EVENTS if event == "all" else [event])
    if not chosen:
        raise BadRequest("--notify-on names no event; to be told nothing, write --notify none")
    return tuple(event for event in EVENTS if event in chosen)
