"""These are the errors that users see. Each says what happened and, where it can, what to do."""

from __future__ import annotations

from collections.abc import Iterable

from hirsel.model.text import first_of


class HirselError(Exception):
    """Hirsel itself could not do what was asked."""

    code = "failed"
    http_status = 500
    exit_status = 125


class BadRequest(HirselError, ValueError):
    """A wrong call, or a request that can never be met."""

    code = "bad-request"
    http_status = 400
    exit_status = 2


class NotFound(BadRequest):
    """The job, node or card that was named does not exist."""

    code = "not-found"
    http_status = 404


class Conflict(BadRequest):
    """The call is well formed, but makes no sense in the present state."""

    code = "conflict"
    http_status = 409


class Denied(BadRequest):
    """The caller may not do that."""

    code = "denied"
    http_status = 403


class Unidentified(Denied):
    code = "unidentified"
    http_status = 401


class Unavailable(HirselError):
    """The pool, or the node that is needed, does not answer."""

    code = "unavailable"
    http_status = 503


class Moved(Unavailable):
    """Another process answers for the pool now. The call changed nothing, and may be made again."""

    code = "moved"


class Removed(HirselError):
    """This node's certificate no longer works."""

    code = "removed"
    http_status = 403


class Unlisted(HirselError):
    """The pool signed this node's certificate, but its store has no record of that, as after a restore."""

    code = "unlisted"
    http_status = 403


class StoreFailed(HirselError):
    """The pool could not write to its disk, so the call changed nothing."""

    code = "store-failed"
    http_status = 507


def body_of(error: HirselError) -> dict[str, dict[str, str]]:
    """Return an error as the HTTP API sends it."""
    return {"error": {"code": error.code, "message": str(error)}}


def error_for(code: str, message: str) -> HirselError:
    """Rebuild an error that crossed a socket."""
    kinds = (BadRequest, NotFound, Conflict, Denied, Unidentified, Unavailable, Moved, Removed, StoreFailed)
    return next((kind for kind in (*kinds, Unlisted) if kind.code == code), HirselError)(message)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a clause to append to a message: the near match of `word`, or else the choices."""
    import difflib

    choices = list(known)
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word[:100].lower(), by_lower, n=1):
        return f"; did you mean {by_lower[near[0]]}?"
    return f"; choose from {first_of(choices, 24)}" if choices else ""
