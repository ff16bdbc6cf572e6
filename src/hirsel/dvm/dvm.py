"""This module follows one DVM from its start to its end. A `Site` runs its daemons."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from hirsel.dvm import prrte
from hirsel.dvm.prrte import DvmError
from hirsel.dvm.slots import Layout
from hirsel.dvm.tool_link import ToolLink
from hirsel.home.users import account_of

_BOOT_SECONDS = 60.0


class Site(Protocol):
    """The machines that DVMs run on."""

    slurm: bool
    """If this is set, `prte` learns the hosts from a Slurm allocation, and starts its daemons itself."""
    own_host: str | None
    """This is the host that this process is on."""
    user: str | None
    """This is the user whom the DVM runs as, if it is not this process's own."""

    async def hosts(self) -> dict[str, int]:
        """Return the hosts that a DVM should span now, with their slots."""

    def new_folder(self, dvm: str) -> str: ...

    async def start(self, dvm: Dvm, host: str | None, arguments: list[str]) -> None:
        """Start `prted` on a host, or for `None`, `prte` here in the DVM's folder."""

    def problem(self, dvm: Dvm) -> str | None:
        """Say how one of the DVM's daemons ended, if one is known to have."""

    async def busy_hosts(self, dvm: Dvm) -> list[str] | None:
        """Return the hosts where the DVM is known to run ranks, if any, or `None` if it is idle."""

    async def stop(self, dvm: Dvm) -> None: ...


class Dvm:
    """One PRRTE distributed virtual machine: its hosts, its folder, and the tool that starts ranks on it."""

    def __init__(self, name: str, site: Site, hosts: Mapping[str, int], folder: str, timeout: float) -> None:
        self.name, self.hosts, self.folder = name, dict(hosts), folder
        self.uri = ""
        self.holders = 0
        """This counts the launches under way, which keep the DVM from being stopped."""
        self.launches = 0
        self.used_at = self.answered_at = time.monotonic()
        self.silent_for = 0.0
        self._site, self._timeout = site, timeout
        self._tool: ToolLink | None = None
        # Made-up names, because two of a pool's nodes may have one host name.
        self._names = {
            host: host if site.slurm else prrte.OWN_HOST if host == site.own_host else f"hirsel-node{at}"
            for at, host in enumerate(hosts)
        }

    @property
    def problem(self) -> str | None:
        """Say why the DVM is dead, if it is."""
        lost = self._tool is not None and self._tool.lost.done()
        return self._site.problem(self) or ("the DVM died" if lost else None)

    async def boot(self) -> None:
        folder, site = Path(self.folder), self._site
        (folder / prrte.RSH_FILE).write_text(prrte.RSH)
        if site.user:  # from here on, nothing in the folder is trusted
            account = account_of(site.user)
            for path in (folder / prrte.RSH_FILE, folder):
                os.chown(path, account.uid, account.gid)
        slots = None if site.slurm else {self._names[host]: count for host, count in self.hosts.items()}
        await site.start(self, None, prrte.head_arguments(slots))
        unstarted = [] if site.slurm else [host for host in self.hosts if host != site.own_host]
        deadline, log = time.monotonic() + _BOOT_SECONDS, folder / prrte.LOG_FILE
        while "DVM ready" not in prrte.read_tail(log):
            calls = {
                h: call for h in unstarted if (call := prrte.read_tail(folder / f"{self._names[h]}.call"))
            }
            unstarted = [host for host in unstarted if host not in calls]
            await asyncio.gather(
                *(site.start(self, host, prrte.daemon_arguments(c)) for host, c in calls.items())
            )
            if problem := self.problem:
                raise DvmError(f"the DVM did not start: {problem}")
            if time.monotonic() > deadline:
                raise DvmError(
                    f"the DVM did not start within {_BOOT_SECONDS:g} s; "
                    f"a firewall may be blocking PRRTE's ports. {prrte.last_words(str(log))}".strip()
                )
            await asyncio.sleep(0.005)
        await self.connect()

    async def connect(self) -> None:
        self.uri = prrte.read_tail(Path(self.folder, prrte.URI_FILE)).partition("\n")[0]
        found = prrte.require_prrte()
        library = await asyncio.to_thread(found.library)
        self._tool = ToolLink(
            library, self.uri, found.environment(self.folder), self._timeout, self._site.user
        )
        await self._tool.connected()

    @property
    def lost(self) -> asyncio.Task[None]:
        assert self._tool is not None
        return self._tool.lost

    async def spawn(
        self, argv: list[str], layout: Layout, env: Sequence[str] = (), follow: bool = False
    ) -> str:
        """Start ranks, and return their job's name."""
        assert self._tool is not None
        job = await self._tool.spawn(argv, env, [(self._names[host], n) for host, n in layout], follow)
        self.answered_at = time.monotonic()
        return job

    @contextlib.contextmanager
    def followed(self, job: str) -> Iterator[asyncio.Future[int]]:
        """Yield a future for the exit status of a job that was started with `follow`."""
        assert self._tool is not None
        self._tool.endings[job] = asyncio.get_running_loop().create_future()
        try:
            yield self._tool.endings[job]
        finally:
            del self._tool.endings[job]

    async def jobs(self) -> list[str]:
        """List the DVM's jobs. A DVM that failed to start has none."""
        return await self._tool.jobs() if self._tool else []

    async def disconnect(self) -> None:
        """Disconnect and leave the DVM running, for the next scheduler to adopt."""
        if self._tool is not None:
            await self._tool.close()

    async def stop(self) -> None:
        await asyncio.gather(self.disconnect(), self._site.stop(self))
        await asyncio.to_thread(shutil.rmtree, self.folder, True)
