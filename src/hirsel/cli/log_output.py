"""This module prints a job's output as it comes, with Hirsel's own notices between the lines."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any, NoReturn

from hirsel.cli import job_text
from hirsel.cli.job_text import View
from hirsel.cli.printing import say, show_json
from hirsel.home.files import write_all

_LINE = re.compile(rb"[^\r\n]*+(?:\r?\n|\r(?=[^\n]))")
"""A carriage return ends a line too, or a progress bar would be held back until its end."""
_LONGEST_LINE = 2**20
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Transcript:
    """A transcript prints batches of a job's output. It prefixes a gang's lines with their ranks."""

    def __init__(
        self, rank: int | None, narrate: bool = False, headings: bool = False, warn: bool = False
    ) -> None:
        self._one_rank, self._narrate, self._headings = rank is not None, narrate, headings
        self._warn = warn or narrate
        self.incomplete = False
        self._partial: dict[tuple[int, str], bytes] = {}
        self._said: set[object] = set()
        self._waiting: str | None = None
        self._source: tuple[str, int] | None = None

    def add(self, answer: dict[str, Any]) -> None:
        job, attempt = answer["job"], answer["attempt"]
        in_array = "index" in job or "tasks" in job
        if self._narrate and (not in_array or not self._said):
            self._report_start(answer["id"], job, attempt)
        if answer["chunks"]:
            self._announce((answer["id"], attempt["attempt"]), in_array)
        for chunk in answer["chunks"]:
            several = len(attempt["ranks"]) > 1 and not job["request"]["launcher"]
            self._print(chunk, merge=several and not self._one_rank)
        for problem in answer["problems"]:
            self._once(problem)
        self.incomplete = bool(answer["problems"])
        if self._warn:
            for warning in (*(attempt["warnings"] if attempt else ()), *job.get("warnings", ())):
                self._once(f"warning: {warning}", key=warning.partition(":")[0])
        if answer.get("attempt_over"):
            for (rank, stream), rest in self._partial.items():
                self._write(stream, b"[%d] %s\n" % (rank, rest) if rest else b"")
            self._partial.clear()
            if self._narrate and attempt and attempt["reason"] and not answer["done"]:
                self._say(f"job {answer['id']}, attempt {attempt['attempt']}: {attempt['reason']}")

    def finish(self, job: View) -> None:
        usage = job.get("usage") or {}
        used = [text] if usage.get("peak_gpu_memory_bytes") and (text := job_text.gpu_usage(usage)) else []
        if job["state"] != "succeeded":
            culprit = job_text.last_lines(job) if len(job["ranks"]) > 1 else []
            self._say("\n".join([job_text.ending(job), *culprit, *used, *job_text.retry_hint(job)]))
        elif used and self._narrate:
            self._say(f"job {job['id']} succeeded; {used[0]}")
        if self._narrate and (advice := job.get("advice")):
            self._say(advice)

    def _report_start(self, name: str, job: View, attempt: View | None) -> None:
        if attempt and attempt["started_at"] is not None:
            again = f" again (attempt {attempt['attempt']})" if attempt["attempt"] > 1 else ""
            self._once(f"job {name} runs{again} {job_text.placement(attempt['ranks'])}")
        if job["state"] == "queued" and re.match(r"node \S+ is (pulling|unpacking) ", job["reason"] or ""):
            self._once(f"job {name}: {job['reason']}")
        elif job["reason"] and (job["state"] == "running" or (job["state"] == "queued" and not attempt)):
            gist = re.sub(r"[0-9.]+( \wi?B)?", "", job["reason"])  # free memory changes all the time
            if gist != self._waiting:
                self._waiting = gist
                self._say(f"job {name}{' is queued' * (job['state'] == 'queued')}: {job_text.why(job)}")

    def _announce(self, source: tuple[str, int], in_array: bool) -> None:
        if source != self._source and self._headings and (source[1] > 1 or in_array):
            self._say(f"job {source[0]}" + f", attempt {source[1]}" * (source[1] > 1))
        self._source = source

    def _once(self, text: str, key: str | None = None) -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self._say(text)

    def _print(self, chunk: dict[str, Any], merge: bool) -> None:
        rank, stream, data = chunk["rank"], chunk["stream"], chunk["data"]
        if merge:
            data = self._partial.pop((rank, stream), b"") + data
            whole = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            lines, rest = _LINE.findall(data, 0, whole + 1) if whole else [], data[whole:]
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest + b"\n"], b""
            self._partial[rank, stream] = rest
            data = b"".join(b"[%d] %s" % (rank, line) for line in lines)
        self._write(stream, data)

    def leave(self, status: int) -> NoReturn:
        """End the command at once, from any thread."""
        os._exit(status)

    def _say(self, text: str) -> None:
        say(text)

    def _write(self, stream: str, data: bytes) -> None:
        write_all(_DESCRIPTORS[stream], data)


class JsonTranscript(Transcript):
    """This prints one JSON list at the end, with an entry for each stream of each rank and attempt."""

    def __init__(self) -> None:
        super().__init__(None)
        self._streams: dict[tuple[str, int, int, str], bytearray] = {}

    def add(self, answer: dict[str, Any]) -> None:
        for chunk in answer["chunks"]:
            key = answer["id"], answer["attempt"]["attempt"], chunk["rank"], chunk["stream"]
            self._streams.setdefault(key, bytearray()).extend(chunk["data"])
        super().add(answer | {"chunks": []})
        if answer["done"]:
            fields = ("id", "attempt", "rank", "stream", "text")
            keys = [
                key
                for _, attempt in itertools.groupby(self._streams, lambda key: key[:2])
                for key in sorted(attempt, key=lambda key: (key[2], _DESCRIPTORS[key[3]]))
            ]
            rows = ((*key, self._streams[key].decode(errors="backslashreplace")) for key in keys)
            show_json([dict(zip(fields, row, strict=True)) for row in rows])
