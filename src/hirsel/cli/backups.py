"""These commands back up a pool, and restore one."""

from __future__ import annotations

import os
import time
import zipfile
from collections.abc import Iterator
from typing import Any

import click

from hirsel.cli.lifecycle import own_home
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import show_outcome
from hirsel.client.location import NotRunning
from hirsel.client.pool import InnerPool
from hirsel.controller.store.archive import MANIFEST, write_backup
from hirsel.home.files import read_json, write_file
from hirsel.home.records import is_elsewhere
from hirsel.model.errors import BadRequest, NotFound, StoreFailed, Unavailable
from hirsel.model.text import counted, quoted_path
from hirsel.model.units import format_duration, format_size


@click.command()
@click.argument("file")
@reporting
def backup(file: str, as_json: bool) -> None:
    """Write the pool's store, keys and config to one file.

    The pool may be running. The file holds secrets, so it is made readable only by you.
    """
    path = os.path.realpath(file)
    _check_target(file, path)
    _write(the_pool(), path)
    size = os.path.getsize(path)
    words = f"wrote a backup of {format_size(size)} to {path}; it holds secrets, so keep it private"
    show_outcome(as_json, {"path": path, "bytes": size}, words)


def _check_target(file: str, path: str) -> None:
    if file == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadRequest(f"{quoted_path(file)} is not a plain file; give the backup a name, such as pool.zip")
    if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
        raise BadRequest(f"cannot write {quoted_path(file)}: its folder is missing, or is not yours to write")
    taken = os.path.exists(path) and os.path.getsize(path)
    if taken and not (zipfile.is_zipfile(path) and zipfile.Path(path, MANIFEST).exists()):
        raise BadRequest(f"{quoted_path(file)} exists and is not a backup, so it is not overwritten")


def _write(pool: InnerPool, path: str) -> None:
    """Ask the controller. If it is down, short of room or of an earlier release, read its home directly."""
    try:
        made = pool.request("POST", "/v1/backup", None, None)
    except (Unavailable, NotFound, StoreFailed) as error:
        home = pool.location.home
        if home and not os.path.exists(home.membership) and os.path.exists(home.store):
            record = read_json(home.controller_record) or {}
            if not is_elsewhere(home, record) or record.get("state") == "down":
                write_backup(home, path)
                return
        if home and isinstance(error, NotRunning):
            raise BadRequest(f"{home.path} holds no pool to back up") from None
        raise
    write_file(path, made, lasting=True)


@click.command()
@click.argument("file")
@reporting
def restore(file: str, as_json: bool) -> None:
    """Restore a backup into this home, whose pool must be down.

    A store that is there is kept. Unfinished jobs are held, as they may have run since the backup, until
    `hirsel resume --restored`.
    """
    from hirsel.daemon.restore import restore

    report = restore(own_home(the_pool()), file)
    show_outcome(as_json, report, "\n".join(_in_words(report)))


def _in_words(report: dict[str, Any]) -> Iterator[str]:
    age = format_duration(max(0.0, time.time() - report["made_at"]))
    yield f"restored into {report['home']} the backup that was made on {report['made_on']} {age} ago"
    if report["kept"]:
        yield f"The store that was there is kept in {report['kept']}."
    if report["config"]:
        yield f"Its config is now in {report['config']}."
    if report["nodes"]:
        yield f"These nodes are members again, even if removed since: {', '.join(report['nodes'])}."
    if report["tokens"]:
        yield "These tokens work again, even if revoked since:"
    for token in report["tokens"]:
        yield f"  {token['id']} of {token['user']}" + (f" ({token['name']})" if token["name"] else "")
    if report["invitations_revoked"]:
        yield f"It revoked {counted(report['invitations_revoked'], 'open invitation')}."
    yield f"The next job is {report['next_job']}. `hirsel up` starts the pool."
    if report["moved"] and report["nodes"]:
        yield "If its address has changed, run `hirsel join` on each node with a new `hirsel invite`."
    if report["held"]:
        held = counted(len(report["held"]), "unfinished job")
        yield f"It holds {held}; once the nodes are back, `hirsel resume --restored` lets the rest run."
