"""Hirsel turns the GPU machines that you already have into one pool."""

TYPE_CHECKING = False  # every process of a pool imports this, and `typing` is slow to load
if TYPE_CHECKING:
    from hirsel.client.jobs import Job, JobInfo
    from hirsel.client.pool import Pool, connect
    from hirsel.client.reporting import report
    from hirsel.model.errors import (
        BadRequest,
        Conflict,
        Denied,
        HirselError,
        NotFound,
        StoreFailed,
        Unavailable,
    )

__version__ = "0.1.0"
__all__ = [
    "BadRequest",
    "Conflict",
    "Denied",
    "HirselError",
    "Job",
    "JobInfo",
    "NotFound",
    "Pool",
    "StoreFailed",
    "Unavailable",
    "connect",
    "report",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'hirsel' has no attribute {name!r}")
    if name == "report":
        from hirsel.client import reporting

        return globals().setdefault(name, reporting.report)
    from hirsel.client import jobs, pool
    from hirsel.model import errors

    return next(getattr(module, name) for module in (pool, jobs, errors) if hasattr(module, name))
