"""This is the controller's end of the `sender` process."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import AsyncGenerator, Sequence

from hirsel.controller.notifications.wording import Message
from hirsel.home.extras import install_command
from hirsel.home.users import account_of
from hirsel.model.errors import BadRequest, HirselError
from hirsel.model.jobs.notify import service_of

_ANSWER_TIMEOUT = 60.0
_MAX_CHECKS_AT_ONCE, _MAX_REMEMBERED = 4, 1024


async def answers(user: str | None, url: str, messages: Sequence[Message]) -> AsyncGenerator[str | None]:
    """Yield what is wrong with the URL, and then with each delivery. Nothing follows a problem."""
    command = [sys.executable, "-P", "-m", "hirsel.controller.notifications.sender", *filter(None, [user])]
    pipe = subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        yield f"could not be opened: {error.strerror}"
        return
    assert process.stdin and process.stdout
    try:
        process.stdin.write(json.dumps({"url": url, "messages": messages}).encode())
        process.stdin.close()
        for _ in range(len(messages) + 1):
            try:
                problem = json.loads(await asyncio.wait_for(process.stdout.readline(), _ANSWER_TIMEOUT))
            except (TimeoutError, ValueError):
                problem = "got no answer from Apprise"
            yield problem
            if problem:
                return
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


class UrlChecker:
    """This has Apprise check URLs before they are accepted, and remembers those that passed."""

    def __init__(self) -> None:
        self._passed: set[tuple[str | None, str]] = set()
        self._turns = asyncio.Semaphore(_MAX_CHECKS_AT_ONCE)

    async def check(self, user: str | None, urls: Sequence[str], what: str) -> None:
        for url in urls:
            async with self._turns:
                if (user, url) not in self._passed:
                    await _check(user, url, what)
            if len(self._passed) >= _MAX_REMEMBERED:
                self._passed.clear()
            self._passed.add((user, url))


async def _check(user: str | None, url: str, what: str) -> None:
    importlib.invalidate_caches()
    if importlib.util.find_spec("apprise") is None:
        raise BadRequest(f"{what} needs Apprise on the controller's machine\n{install_command('notify')}")
    try:
        await asyncio.to_thread(account_of, user) if user else None
    except HirselError as error:
        raise BadRequest(f"{what} is opened as you on the controller's machine, but {error}") from None
    async with contextlib.aclosing(answers(user, url, [])) as results:
        if problem := await anext(results):
            raise BadRequest(f"{what}: the URL that begins {service_of(url)} {problem}")
