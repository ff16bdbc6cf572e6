"""Every route that programs may rely on, with the types of its fields and its answer."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from hirsel.controller.api.schema import accounts, jobs, leases, pool
from hirsel.controller.api.schema.values import Nothing


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    fields: Any
    answer: Any
    """A type, or `None` for text."""


def shape_of(method: str, path: str) -> str:
    """The same for a route's pattern and for its operation's path."""
    return f"{method} " + re.sub(r"\(.*?\)|\{.*?\}", "*", path)


def _get(path: str, summary: str, answer: Any, fields: Any = Nothing) -> Operation:
    return Operation("GET", f"/v1/{path}", summary, fields, answer)


def _post(path: str, summary: str, answer: Any, fields: Any = Nothing) -> Operation:
    return Operation("POST", f"/v1/{path}", summary, fields, answer)


OPERATIONS = {
    "jobs": (
        _post("jobs", "Submit a job", jobs.Submitted, jobs.Submission),
        _get("jobs", "List jobs", jobs.Jobs, jobs.Listing),
        _get("search", "Filter and sort jobs", jobs.Found, jobs.Searching),
        _get("jobs/{job}", "Show a job or a task", jobs.Job),
        _get("jobs/{job}/tasks", "List the tasks of an array", jobs.Jobs, jobs.TaskListing),
        _post("jobs/{job}/cancel", "Cancel a job or a task", jobs.Job, jobs.Cancelling),
        _post("jobs/{job}/signal", "Signal the running ranks of a job", jobs.Signalled, jobs.Signalling),
        _post("jobs/{job}/retry", "Run a job again", jobs.Retried, jobs.Retrying),
        _post("jobs/{job}/update", "Change a job", jobs.Job, jobs.Changes),
        _post("jobs/{job}/hold", "Keep a job from starting", jobs.Job),
        _post("jobs/{job}/resume", "Let a held job start", jobs.Job),
        _post("jobs/{job}/output", "Read output", jobs.Output, jobs.Reading),
        _post("jobs/{job}/stdin", "Feed standard input", jobs.Taken, jobs.Input),
        _post("jobs/{job}/tether", "Keep a tied job alive while this connection lasts", Nothing),
        _post("wait", "Wait for jobs to end", jobs.Progress, jobs.Waiting),
        _post("idle", "Wait until nothing can start", jobs.Idle, jobs.Idling),
        _post("prune", "Delete old jobs", pool.Pruned, pool.Pruning),
    ),
    "pool": (
        _get("status", "Show every node and offering", pool.Status),
        _get("overview", "Show sums, alerts and a page of nodes", pool.Overview, pool.Looking),
        _get("findings", "Show what the monitors found", pool.Findings),
        _get("nodes/{node}", "Show a node", pool.Node),
        _get("nodes/{node}/history", "Show the past readings of its cards", pool.History, pool.Span),
        _post("nodes/{node}/drain", "Start nothing more on a node", pool.NodeChanged),
        _post("nodes/{node}/resume", "Use a drained node again", pool.NodeChanged),
        _post("nodes/{node}/dead", "Declare a lost node dead", pool.NodeChanged),
        _post("nodes/{node}/remove", "Remove a node", pool.NodeChanged),
        _post("cards/clear", "Clear the fault of a card", pool.Cleared, pool.Clearing),
        _post("invitations", "Invite machines", accounts.Invitation, accounts.Inviting),
        _post("invitations/revoke", "Revoke all invitations", accounts.InvitationsRevoked),
        _post("down", "Stop the pool", pool.Stopped, pool.Stopping),
        _get("openapi.json", "Get this document", dict[str, Any]),
        Operation("GET", "/metrics", "Get metrics for Prometheus", Nothing, None),
    ),
    "leases": (
        _get("offerings", "List offerings", leases.Offerings),
        _post("offerings/{offering}", "Define an offering", leases.Offering, leases.Definition),
        _post("offerings/{offering}/remove", "Remove an offering", leases.Named),
        _get("leases", "List leases", leases.Leases),
        _post("leases", "Take a lease", leases.Lease, leases.Leasing),
        _get("leases/{lease}", "Show a lease", leases.Lease),
        _post("leases/{lease}/release", "Release a lease", leases.Released, leases.Releasing),
        _get("guests", "List guests", leases.Guests),
        _post("guests/attach", "Give a guest a GPU", leases.Attached, leases.Attaching),
        _post("guests/detach", "Take GPUs from a guest", leases.Detached, leases.Detaching),
    ),
    "team": (
        _get("me", "Show the caller", accounts.Me),
        _get("usage", "Show usage by user", accounts.Usage, accounts.Period),
        _get("quotas", "List quotas", accounts.Quotas),
        _post("quotas/{user}", "Set a quota", accounts.Quota, accounts.Limits),
        _post("quotas/{user}/remove", "Remove a quota", accounts.User),
        _get("tokens", "List tokens", accounts.Tokens),
        _post("tokens", "Make a token", accounts.NewToken, accounts.TokenOptions),
        _post("tokens/{token}/revoke", "Revoke a token", accounts.Revoked),
    ),
}
PRIVATE = {
    *(f"POST /v1/attempts/*/checkpoints{verb}" for verb in ("", "/read", "/remove")),
    *(f"POST /v1/{path}" for path in ("knock", "act-for", "nodes/*/pods", "own-node/restore")),
    "GET /v1/own-node",
}
"""What Hirsel's own parts call."""
