"""The route table, and what a user may see of another's job."""

import subprocess
import sys
from typing import TypedDict

import pytest

from hirsel.controller.api import redaction
from hirsel.controller.api.schema import jobs, pool
from hirsel.model.routes import ROUTES


def job_of(user, state="failed"):
    return {
        "id": "1",
        "user": user,
        "state": state,
        "reason": "why",
        "command": ["./secret"],
        "cwd": "/secret",
        "request": {"cpus": 1},
        "usage": None,
        "attempts": [{"attempt": 1, "reason": "secret", "checkpoints": [{"step": 3}]}],
        "ranks": [{"rank": 0, "log_files": ["/secret"], "gpus": [{"index": 0}]}],
    }


def test_a_user_sees_their_own_job_whole_and_only_the_listed_fields_of_anothers():
    own, other, waiting = redaction.redactor("Jobs")(
        {"jobs": [job_of("bob"), job_of("alice"), job_of("alice", "queued")], "next": None}, "bob"
    )["jobs"]

    assert own == job_of("bob") and waiting["reason"] == "why"
    assert other == job_of("alice") | {
        "reason": None,
        "command": [],
        "cwd": None,
        "attempts": [{"attempt": 1, "reason": None, "checkpoints": [{"step": 3}]}],
        "ranks": [{"rank": 0, "log_files": [], "gpus": [{"index": 0}]}],
    }


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        (jobs.Job, lambda job: job),
        (jobs.Request, lambda job: job["request"]),
        (jobs.Attempt, lambda job: job["attempts"][0]),
        (jobs.Gpu, lambda job: job["ranks"][0]["gpus"][0]),
    ],
)
def test_a_new_field_is_hidden_until_it_is_listed(kind, part, monkeypatch):
    job, redact = job_of("alice"), redaction.redactor("Job")
    part(job)["diary"] = "private/diary"

    assert "diary" not in part(redact(job, "bob"))
    monkeypatch.setitem(redaction._VISIBLE, kind, redaction._VISIBLE[kind] | {"diary"})
    assert part(redact(job, "bob"))["diary"] == "private/diary"


LEFT_OUT = {"commit", "dirty", "snapshot", "clean_env", "notify", "image", "annotations"}
LEFT_OUT |= {"sweep", "parameters", "arguments", "results"}
"""Optional fields that only a job's owner is given."""
LEFT_OUT |= {"port", "server"}
LEFT_OUT |= {"last_error"}
LEFT_OUT |= {"auto_share", "advice"}


def test_every_field_of_the_release_is_either_listed_or_given_empty():
    for kind, listed in redaction._VISIBLE.items():
        assert listed <= kind.__annotations__.keys() <= listed | redaction._BLANKS.keys() | LEFT_OUT, kind


def test_jobs_are_found_by_the_answers_type_and_not_by_its_keys(monkeypatch):
    class Inner(TypedDict):
        blocker: jobs.Retried | None

    class New(TypedDict):
        deep: list[Inner]
        process: pool.Process

    monkeypatch.setattr(pool, "New", New, raising=False)
    process = {"user": "alice", "command": "python"}
    answer = {"deep": [{"blocker": job_of("alice")}, {"blocker": None}], "process": process}

    seen = redaction.redactor("New")(answer, "bob")

    assert "secret" not in str(seen) and seen["deep"][0]["blocker"]["id"] == "1"
    assert seen["process"] == process


def test_the_dashboard_passes_on_no_write_but_cancelling_and_reading_output():
    relayed = {route.path for route in ROUTES if route.relayed and route.method != "GET"}

    assert relayed == {"/v1/jobs/{job}/cancel", "/v1/jobs/{job}/output"}


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("hirsel.dashboard.server", ("hirsel.controller", "hirsel.transport")),
        ("hirsel.controller.api.routing", ("hirsel.controller.api.schema",)),
    ],
)
def test_the_dashboard_loads_no_server_and_a_server_starts_without_the_types(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert not [name for name in loaded if name.startswith(unwanted)]
