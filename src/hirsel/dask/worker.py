"""This is the program of a worker's job. It serves its cluster, and exits when the cluster goes."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import ssl
import sys
import tempfile
import traceback

import dask

from hirsel.dask.contact import VARIABLE, Contact, security_of
from hirsel.dask.internals import ClusterWorker, Status, only_warnings
from hirsel.model.addresses import parse_address
from hirsel.model.errors import HirselError

_CONNECT_TIMEOUT = 5
_JOIN_TIMEOUT = 120
_CONFIG = {
    "distributed.worker.memory.pause": False,  # nothing would free the memory, so it would pause for ever
    "distributed.diagnostics.nvml": False,  # it reads whole cards, and a sick one would hang it
    "distributed.admin.tick.limit": "1h",  # a task may well hold the GIL
}


def find_scheduler(addresses: list[str], context: ssl.SSLContext) -> tuple[str, str]:
    """Return the first address at which the scheduler answers, and this node's own address on that route."""
    problems = []
    for address in addresses:
        try:
            peer = parse_address(address.removeprefix("tls://"), "the scheduler's address")
            with socket.create_connection(peer, _CONNECT_TIMEOUT) as plain:
                plain.settimeout(_JOIN_TIMEOUT)  # the caller's process may be busy
                with context.wrap_socket(plain) as connection:
                    return address, connection.getsockname()[0]
        except OSError as error:
            problems.append(f"{address}: {error.strerror or error}")
    raise HirselError(
        f"this node cannot connect to the caller's machine ({'; '.join(problems)}). "
        "Run the caller on a machine that the nodes can reach, or name its address with host="
    )


async def serve(name: str, contact: Contact, scratch: str) -> None:
    security = security_of(contact.certificate, contact.key)
    scheduler, host = find_scheduler(contact.addresses, security.get_connection_args("worker")["ssl_context"])
    worker = ClusterWorker(
        scheduler,
        name=name,
        host=f"[{host}]" if ":" in host else host,
        protocol="tls",
        security=security,
        nthreads=contact.threads,
        memory_limit=contact.memory_bytes,
        local_directory=scratch,
        death_timeout=_JOIN_TIMEOUT,
    )
    try:
        await worker
    except Exception as error:
        raise HirselError(f"the worker could not join its cluster: {error.__cause__ or error}") from None
    # Dask's own closing would wait for a running task, whose result nobody can fetch any more.
    while worker.status not in (Status.closing, Status.closed, Status.failed):
        await asyncio.sleep(0.1)


def main() -> None:
    dask.config.set(_CONFIG)
    scratch, status = tempfile.mkdtemp(prefix="hirsel-dask-"), 1
    try:
        contact = Contact.from_text(os.environ.pop(VARIABLE))
        sys.path[:] = dict.fromkeys([*map(os.path.abspath, contact.path), *sys.path])
        with only_warnings():
            asyncio.new_event_loop().run_until_complete(serve(sys.argv[1], contact, scratch))
        status = 0
    except HirselError as error:
        print(f"hirsel: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    main()
