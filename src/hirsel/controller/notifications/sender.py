"""`python -m hirsel.controller.notifications.sender [USER]` checks or opens Apprise URLs as that user.

It reads one request as JSON, and writes a line of JSON for each part of it: `null`, or what went wrong.
Apprise reads files that a URL names, and blocks on the network, so the controller never imports it.
"""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from hirsel.home.users import account_of, become
from hirsel.model.jobs.notify import without_url
from hirsel.model.text import printable


class _LastWarning(logging.Handler):
    """Apprise gives its reasons only to its logger, so this keeps the latest."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


def _problems(request: dict[str, Any]) -> Iterator[str | None]:
    import apprise

    warning = _LastWarning(logging.WARNING)
    logging.getLogger("apprise").addHandler(warning)
    services = apprise.Apprise()
    if (service := apprise.Apprise.instantiate(request["url"])) is None or not services.add(service):
        known = request["url"].partition("://")[0].lower() in apprise.plugins.N_MGR
        yield "lacks a part that the service needs, or has a wrong one" if known else "names no known service"
        return
    yield None if service.enabled else "names a service whose Python package is not installed"
    for title, body, level in request["messages"]:
        warning.text = ""
        kind = apprise.NotifyType(level)
        if services.notify(body, title, notify_type=kind, body_format=apprise.NotifyFormat.TEXT):
            yield None
        else:
            yield printable(without_url(warning.text, request["url"])[:200]) or "the service did not take it"
            return


def main() -> None:
    if sys.argv[1:]:
        become(account_of(sys.argv[1]))
    os.chdir("/")
    for problem in _problems(json.load(sys.stdin)):
        print(json.dumps(problem), flush=True)


if __name__ == "__main__":
    main()
