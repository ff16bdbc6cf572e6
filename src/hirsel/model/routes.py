"""The route table declares every route of the HTTP API, once.

The servers, the OpenAPI document and the dashboard's relay are all made from it. It names handlers and
types and does not import them, so that a client can read it, and so that a daemon starts without the types.
"""

from __future__ import annotations

from enum import Enum
from functools import partial
from typing import NamedTuple


class Access(Enum):
    """Who may call a route, besides the pool's administrators."""

    USER = "any user of the pool"
    OWNER = "the user whose job the path names"
    ADMIN = "nobody else"
    INVITED = "a machine with an invitation, which is served apart from the rest of the API"


class Route(NamedTuple):
    """One route of the API. `answer` and `request` name types in `hirsel.controller.api.schema`."""

    method: str
    path: str
    handler: str
    """It is `GROUP.NAME`. A group is a module of `hirsel.controller.api`, or `node` or `daemon`."""
    access: Access
    summary: str = ""
    answer: str | None = None
    """It is `None` for an answer that is not JSON, and for an internal route. Neither may hold a job."""
    request: str = "Nothing"
    relayed: bool = False
    """The dashboard passes the route on."""
    offline: bool = True
    """A Slurm pool answers the route between allocations too."""
    changes: bool = True
    """A POST changes the pool, so it goes in the audit log and is refused to a suspended user.

    It is false for a POST that only reads, waits, or carries a running job's data.
    """
    binary: bool = False
    """The request's body is bytes, if it is a POST, and else the answer is."""

    @property
    def group(self) -> str:
        return self.handler.partition(".")[0]

    def pattern(self, parameter: str = "[^/]+") -> str:
        """Return a regular expression for the path, with a group for its parameter, if it has one."""
        before, _, rest = self.path.replace(".", r"\.").partition("{")
        name, _, after = rest.partition("}")
        return f"{before}({'[0-9]{1,18}' if name == 'ticket' else parameter}){after}" if name else before


USER, OWNER, ADMIN = Access.USER, Access.OWNER, Access.ADMIN
_get, _post = partial(Route, "GET"), partial(Route, "POST")
_relayed_get, _relayed_post = partial(_get, relayed=True), partial(_post, relayed=True)
_online_post = partial(_post, offline=False)
_reading_post, _data_post = partial(_post, changes=False), partial(_online_post, changes=False)
_JOB, _NODE, _CHECKPOINTS = "/v1/jobs/{job}", "/v1/nodes/{node}", "/v1/attempts/{ticket}/checkpoints"
_CHANNEL = _JOB + "/channel"

_JOB_ROUTES = (
    _post("/v1/jobs", "submission.submit", USER, "Submit a job", "Submitted", "Submission"),
    _relayed_get("/v1/jobs", "listings.jobs", USER, "List jobs", "Jobs", "Listing"),
    _relayed_get("/v1/search", "monitoring.search", USER, "Filter and sort jobs", "Found", "Searching"),
    _relayed_get(_JOB, "jobs.show", USER, "Show a job or a task", "Job"),
    _relayed_get(
        _JOB + "/tasks", "listings.tasks", USER, "List the tasks of an array", "Jobs", "TaskListing"
    ),
    _relayed_get(_JOB + "/results", "results.results", OWNER, "List results", "Results", "ResultPaging"),
    _relayed_post(_JOB + "/cancel", "jobs.cancel", OWNER, "Cancel a job or a task", "Job", "Cancelling"),
    _post(
        _JOB + "/signal",
        "signals.signal",
        OWNER,
        "Signal the running ranks of a job",
        "Signalled",
        "Signalling",
    ),
    _post(_JOB + "/retry", "jobs.retry", OWNER, "Run a job again", "Retried", "Retrying"),
    _post(_JOB + "/requeue", "jobs.requeue", OWNER, "Stop a job and queue it again", "Job", "Requeuing"),
    _post(_JOB + "/update", "jobs.update", OWNER, "Change a job", "Job", "Updating"),
    _post(_JOB + "/hold", "jobs.hold", OWNER, "Keep a job from starting", "Job"),
    _post(_JOB + "/resume", "jobs.resume", OWNER, "Let a held job start", "Job"),
    _relayed_post(
        _JOB + "/output", "output.output", OWNER, "Read output", "Output", "Reading", changes=False
    ),
    _data_post(_JOB + "/stdin", "stdin.feed", OWNER, "Feed standard input", "Taken", "Input"),
    _data_post(
        _JOB + "/tether",
        "tethers.tether",
        OWNER,
        "Keep a tied job alive while this connection lasts",
        "Nothing",
    ),
    _reading_post("/v1/rows", "rows.rows", USER, "List chosen columns of many jobs", "Rows", "RowSelection"),
    _online_post(_JOB + "/exec", "channels.execute", OWNER, "Run a command in a job", "Opened", "Executing"),
    _data_post(
        _CHANNEL + "/read", "channels.read", OWNER, "Read a channel", "ChannelEvents", "ChannelReading"
    ),
    _data_post(_CHANNEL + "/write", "channels.write", OWNER, "Write to a channel", "Taken", "ChannelInput"),
    _data_post(
        _CHANNEL + "/control", "channels.control", OWNER, "Signal or resize", "Nothing", "Controlling"
    ),
    _data_post(_CHANNEL + "/close", "channels.close", OWNER, "Close a channel", "Nothing", "OfChannel"),
    _online_post(_JOB + "/forward", "forwarding.begin", OWNER, "Ask to reach a job's port", "Forwarding"),
    _data_post(
        _JOB + "/forward/connect", "forwarding.connect", OWNER, "Connect to its port", "Opened", "Connecting"
    ),
    _get(_JOB + "/steps", "steps.steps", OWNER, "List the steps of a job", "Steps"),
    _online_post(
        _JOB + "/steps/signal", "steps.signal", OWNER, "Signal steps", "StepsSignalled", "SignallingSteps"
    ),
    _reading_post("/v1/wait", "wait.wait", USER, "Wait for jobs to end", "Progress", "Waiting"),
    _reading_post("/v1/idle", "wait.idle", ADMIN, "Wait until nothing can start", "Idle", "Idling"),
    _post(_JOB + "/prune", "pruning.prune_job", OWNER, "Delete a job that has ended", "Pruned", "PruningJob"),
    _post("/v1/prune", "pruning.prune", ADMIN, "Delete old jobs", "Pruned", "Pruning"),
    _reading_post(
        "/v1/snapshots/tar",
        "snapshots.add_tar",
        USER,
        "Store a tar file as a snapshot",
        "Stored",
        binary=True,
    ),
    _get(_JOB + "/written", "snapshots.written", OWNER, "List the files that a job wrote", "Written"),
    _get(
        _JOB + "/written/content",
        "snapshots.content",
        OWNER,
        "Read a file that a job wrote",
        request="FileReading",
        binary=True,
    ),
)
_POOL_ROUTES = (
    _relayed_get("/v1/status", "pool.status", USER, "Show every node and offering", "Status"),
    _relayed_get(
        "/v1/overview",
        "monitoring.overview",
        USER,
        "Show sums, alerts and a page of nodes",
        "Overview",
        "Looking",
    ),
    _get("/v1/findings", "pool.findings", USER, "Show what the monitors found", "Findings"),
    _relayed_get(_NODE, "monitoring.node", USER, "Show a node", "Node"),
    _relayed_get(
        _NODE + "/history",
        "monitoring.history",
        USER,
        "Show the past readings of its cards",
        "History",
        "Span",
    ),
    _post(_NODE + "/drain", "pool.drain", ADMIN, "Drain a node, now or later", "NodeDrained", "Draining"),
    _post(_NODE + "/resume", "pool.resume", ADMIN, "Use a drained node again", "NodeChanged"),
    _post(_NODE + "/dead", "pool.dead", ADMIN, "Declare a lost node dead", "NodeChanged"),
    _online_post(
        _NODE + "/end-unknown",
        "backups.end_unknown",
        ADMIN,
        "End the ranks that the store lacks",
        "NodeChanged",
    ),
    _post("/v1/backup", "backups.backup", ADMIN, "Make a backup"),
    _post(
        "/v1/restored/resume", "backups.resume", ADMIN, "Let the jobs start that a restore held", "Resumed"
    ),
    _online_post(_NODE + "/remove", "enrolment.remove", ADMIN, "Remove a node", "NodeChanged"),
    _post("/v1/cards/clear", "pool.clear", ADMIN, "Clear the fault of a card", "Cleared", "Clearing"),
    _online_post("/v1/invitations", "enrolment.invite", ADMIN, "Invite machines", "Invitation", "Inviting"),
    _online_post(
        "/v1/invitations/revoke", "enrolment.revoke", ADMIN, "Revoke all invitations", "InvitationsRevoked"
    ),
    _online_post("/v1/down", "daemon.bring_down", ADMIN, "Stop the pool", "Stopped", "Stopping"),
    _relayed_get("/v1/openapi.json", "monitoring.description", USER, "Get this document", "AnyObject"),
    _get("/metrics", "monitoring.metrics", USER, "Get metrics for Prometheus"),
)
_LEASE_ROUTES = (
    _relayed_get("/v1/offerings", "leases.offerings", USER, "List offerings", "Offerings"),
    _post("/v1/offerings/{offering}", "leases.define", ADMIN, "Define an offering", "Offering", "Definition"),
    _post("/v1/offerings/{offering}/remove", "leases.remove", ADMIN, "Remove an offering", "Named"),
    _relayed_get("/v1/leases", "leases.leases", USER, "List leases", "Leases"),
    _post("/v1/leases", "leases.lease", ADMIN, "Take a lease", "Lease", "Leasing"),
    _get("/v1/leases/{lease}", "leases.show", USER, "Show a lease", "Lease"),
    _post("/v1/leases/{lease}/release", "leases.release", ADMIN, "Release a lease", "Released", "Releasing"),
    _get("/v1/guests", "leases.guests", USER, "List guests", "Guests"),
    _post("/v1/guests/attach", "leases.attach", ADMIN, "Give a guest a GPU", "Attached", "Attaching"),
    _post("/v1/guests/detach", "leases.detach", ADMIN, "Take GPUs from a guest", "Detached", "Detaching"),
)
_TEAM_ROUTES = (
    _relayed_get("/v1/me", "accounts.me", USER, "Show the caller", "Me"),
    _relayed_get("/v1/usage", "usage.usage", USER, "Show usage by user", "Usage", "Period"),
    _get("/v1/quotas", "quotas.quotas", USER, "List quotas", "Quotas"),
    _online_post("/v1/quotas/{user}", "quotas.set_quota", ADMIN, "Set a quota", "CheckedQuota", "Limits"),
    _online_post("/v1/quotas/{user}/remove", "quotas.remove_quota", ADMIN, "Remove a quota", "User"),
    _get("/v1/users", "users.users", ADMIN, "List users", "Users"),
    _post("/v1/users/{user}/suspend", "users.suspend", ADMIN, "Suspend a user", "UserChanged", "Suspending"),
    _post("/v1/users/{user}/resume", "users.resume", ADMIN, "Resume a user", "UserChanged"),
    _get("/v1/audit", "audit.audit", ADMIN, "Show who changed what", "AuditLog", "AuditFilter"),
    _relayed_get("/v1/reservations", "reservations.reservations", USER, "List reservations", "Reservations"),
    _online_post(
        "/v1/reservations", "reservations.reserve", USER, "Book cards", "NewReservation", "Reserving"
    ),
    _post(
        "/v1/reservations/{reservation}/remove",
        "reservations.unreserve",
        USER,
        "End a reservation",
        "Unreserved",
    ),
    _get("/v1/tokens", "accounts.tokens", USER, "List tokens", "Tokens"),
    _online_post("/v1/tokens", "accounts.make_token", USER, "Make a token", "NewToken", "TokenOptions"),
    _online_post("/v1/tokens/{token}/revoke", "accounts.revoke", USER, "Revoke a token", "Revoked"),
)
PUBLIC = {"jobs": _JOB_ROUTES, "pool": _POOL_ROUTES, "leases": _LEASE_ROUTES, "team": _TEAM_ROUTES}
"""Programs may rely on these routes. They are grouped by their tag in the OpenAPI document."""

_INTERNAL = (
    # The handlers of checkpoints ask for the attempt's key.
    _data_post(_CHECKPOINTS, "checkpoints.holders", USER),
    _data_post(_CHECKPOINTS + "/read", "checkpoints.read", USER),
    _data_post(_CHECKPOINTS + "/remove", "checkpoints.remove", USER),
    _data_post(_CHECKPOINTS + "/target", "checkpoints.target", USER),
    _data_post(_CHECKPOINTS + "/copy", "checkpoints.copy", USER),
    _get(_JOB + "/checkpoints", "inspection.holders", OWNER),
    _get(_JOB + "/checkpoints/read", "inspection.read", OWNER),
    _data_post(_JOB + "/steps", "steps.create", OWNER),
    _data_post(_JOB + "/steps/start", "steps.start", OWNER),
    _data_post(_JOB + "/steps/end", "steps.end", OWNER),
    _get("/v1/snapshots", "snapshots.stored", USER),
    _reading_post("/v1/snapshots/missing", "snapshots.missing", USER),
    _reading_post("/v1/snapshots/chunks", "snapshots.add_chunks", USER),
    _reading_post("/v1/snapshots/abandon", "snapshots.abandon", USER),
    _reading_post("/v1/snapshots", "snapshots.add", USER),
    _get(_JOB + "/code", "snapshots.code", OWNER),
    _get(_JOB + "/files", "snapshots.holders", OWNER),
    _reading_post(_JOB + "/files", "snapshots.files", OWNER),
    _online_post("/v1/enrol", "enrolment.enrol", Access.INVITED),
    _data_post("/v1/knock", "enrolment.knock", ADMIN),
    _data_post("/v1/act-for", "accounts.act_for", ADMIN),
    _reading_post(_NODE + "/pods", "leases.pods", ADMIN),
    _get("/v1/down", "wait.until_down", USER, offline=False),
    _get("/v1/own-node", "node.own_node", ADMIN, offline=False),
    _online_post("/v1/own-node/restore", "node.restore", ADMIN),
)
"""Only Hirsel's own parts call these routes."""

ROUTES = (*(route for group in PUBLIC.values() for route in group), *_INTERNAL)
"""A server tries them in this order, so the busiest come first."""
