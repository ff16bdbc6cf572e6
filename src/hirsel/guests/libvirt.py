"""This module talks to libvirt through `virsh`, which every KVM host has, and which is killed if it hangs.

Guests are named to it by UUID alone, so no name ever reaches a command line.
"""

from __future__ import annotations

import os
import subprocess
from xml.etree.ElementTree import ParseError

from hirsel.guests.definitions import devices_of, hostdev_xml, parse_domains
from hirsel.model.errors import Unavailable
from hirsel.model.guests import Guest, parse_uuid
from hirsel.model.records import DeviceAssignment
from hirsel.model.text import printable

_TIMEOUT = 15.0
_AT_ONCE = 500
"""One call names at most this many guests, which keeps its argument within Linux's limit."""


class Hung(Unavailable):
    """`virsh` gave no answer in time, and was killed."""


class NotInstalled(Unavailable):
    """This machine has no `virsh`."""


class Libvirt:
    """This class lists and changes the guests at one libvirt address."""

    def __init__(self, uri: str | None) -> None:
        self.uri = uri or os.environ.get("LIBVIRT_DEFAULT_URI") or "qemu:///system"

    def guests(self) -> tuple[Guest, ...]:
        """List every guest. One that starts, stops or goes meanwhile spoils a try, so there are several."""
        for _ in range(2):
            try:
                return self._guests()
            except Hung:
                raise
            except Unavailable:
                pass
        return self._guests()

    def plug(self, guest: str, assignment: DeviceAssignment) -> None:
        """Add a device to a guest's definition. A running guest gets it when it next starts."""
        self._virsh("attach-device", guest, "/dev/stdin", "--config", input=hostdev_xml(assignment))

    def unplug(self, guest: str, assignment: DeviceAssignment) -> None:
        self._virsh("detach-device", guest, "/dev/stdin", "--config", input=hostdev_xml(assignment))

    def _guests(self) -> tuple[Guest, ...]:
        listed = self._virsh("list --all --persistent --uuid; echo /; list --uuid")
        persistent, _, running = listed.partition("/")
        defined, live = self._definitions(persistent, "--inactive"), self._definitions(running, "")
        return tuple(
            Guest(
                uuid=uuid,
                name=name,
                running=uuid in live,
                persistent=uuid in defined,
                defined=defined[uuid][1] if uuid in defined else (),
                live=live[uuid][1] if uuid in live else (),
            )
            for uuid, (name, _) in sorted((live | defined).items())
        )

    def _definitions(self, listed: str, flag: str) -> dict[str, tuple[str, tuple[str, ...]]]:
        uuids, found = [parse_uuid(word, "libvirt's guest") for word in listed.split()], {}
        for at in range(0, len(uuids), _AT_ONCE):
            output = self._virsh("; ".join(f"dumpxml {uuid} {flag}" for uuid in uuids[at : at + _AT_ONCE]))
            try:
                for domain in parse_domains(output):
                    found[domain.findtext("uuid", "")] = domain.findtext("name", ""), devices_of(domain)
            except (ParseError, ValueError) as error:
                raise Unavailable(f"libvirt gave a definition that cannot be read: {error}") from None
        return found

    def _virsh(self, *words: str, input: str | None = None) -> str:
        try:
            done = subprocess.run(
                ["virsh", "--quiet", "--connect", self.uri, *words],
                input=(input or "").encode(),
                capture_output=True,
                timeout=_TIMEOUT,
                env=os.environ | {"LC_ALL": "C.UTF-8", "LIBVIRT_AUTOSTART": "0"},
                start_new_session=True,  # with no terminal, it cannot ask for a password
            )
        except FileNotFoundError:
            raise NotInstalled("virsh is not installed; it comes with libvirt's client package") from None
        except subprocess.TimeoutExpired:
            raise Hung(f"libvirt at {printable(self.uri)} gave no answer within {_TIMEOUT:g} s") from None
        except OSError as error:
            raise Unavailable(f"virsh cannot be run: {error.strerror}") from None
        # Of several commands, only the last sets the status.
        lines = done.stderr.decode(errors="replace").splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        if done.returncode or errors:
            raise Unavailable(printable(f"libvirt at {self.uri}: {(errors or lines or ['it failed'])[-1]}"))
        return done.stdout.decode(errors="replace")
