"""`python -m hirsel.dvm.tool LIBRARY URI [USER]`: makes PMIx calls that its parent can give up on.

Requests and answers are lines of JSON on standard input, which is a socket. Jobs outlive this process.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import sys
import threading
from typing import Any

from hirsel.dvm import pmix
from hirsel.home.users import account_of, become

_EXIT_TIMEOUT = 1.0
"""Once the parent has hung up, the calls that are left have this many seconds to finish."""
_SHARED: pmix.Attributes = {"pmix.bindto": "none", "pmix.mapby": ":OVERSUBSCRIBE"}


class Server:
    """The child process's loop, which makes one PMIx call for each request of its parent."""

    def __init__(self) -> None:
        self._parent = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._requests: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._writing = threading.Lock()

    def serve(self, library: str, uri: str) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            tool = pmix.Tool(library, uri, self._on_event)
        except (pmix.PmixError, OSError, AttributeError) as error:
            self._say({"call": 0, "error": str(error)})
            return
        self._say({"call": 0})
        while request := self._requests.get():
            try:
                self._say({"call": request["call"], "result": self._answer(tool, request)})
            except pmix.PmixError as error:
                self._say({"call": request["call"], "error": str(error)})
        tool.close()

    def _answer(self, tool: pmix.Tool, request: dict[str, Any]) -> Any:
        if "apps" not in request:
            return tool.jobs()
        env = list(map(os.fsencode, request["env"]))
        apps = [
            pmix.App(list(map(os.fsencode, request["argv"])), env, b"/", host, ranks)
            for host, ranks in request["apps"]
        ]
        return tool.spawn(apps, {**_SHARED, **({"pmix.notecomp": True} if request["follow"] else {})})

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._parent.makefile("rb"):
                self._requests.put(json.loads(line))
        self._requests.put(None)
        threading.Event().wait(_EXIT_TIMEOUT)
        os._exit(1)

    def _on_event(self, code: int, details: pmix.Details) -> None:
        if code == pmix.LOST_CONNECTION:
            os._exit(1)
        job = str(details.get("pmix.evproc"))
        self._say({"ended": job, "status": details.get("pmix.job.term.status", 0)})

    def _say(self, answer: dict[str, Any]) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._parent.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    if sys.argv[3:]:
        become(account_of(sys.argv[3]))
    Server().serve(*sys.argv[1:3])
    os._exit(0)
