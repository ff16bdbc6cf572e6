"""This module finds a node's container runtimes, and says what they lack."""

from __future__ import annotations

import glob
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.images import HOW_TO_GET_A_RUNTIME
from hirsel.node.keeper.reading import read_start

APPTAINER, PODMAN = "apptainer", "podman"
NVIDIA_KIND = "nvidia.com/gpu"
HOW_TO_DESCRIBE_CARDS = "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` as root"
_SUBJECT = "containers"
_LOOK_INTERVAL = 10.0


class Runtimes:
    """This holds the node's runtimes, and looks again now and then, so that a new one needs no restart."""

    def __init__(self) -> None:
        self.programs: dict[str, str] = {}
        self.findings: tuple[Finding, ...] = ()
        self._look_at = 0.0

    def refresh(self, cards: Sequence[Card]) -> None:
        if self._look_at <= time.monotonic():
            self._look_at = time.monotonic() + _LOOK_INTERVAL
            self.programs = find_runtimes()
            self.findings = tuple(findings(self.programs, cards))


def find_runtimes() -> dict[str, str]:
    """Return the path of each runtime on the PATH or beside this Python, with the preferred one first."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    found = {name: shutil.which(name, path=path) for name in (APPTAINER, PODMAN)}
    return {name: os.path.abspath(program) for name, program in found.items() if program}


def describes_nvidia_cards() -> bool:
    """Say whether a CDI file tells Podman what NVIDIA's cards need."""
    files = [*glob.glob("/etc/cdi/*"), *glob.glob("/var/run/cdi/*")]
    return any(NVIDIA_KIND.encode() in read_start(file, 2**20) for file in files)


def findings(runtimes: Mapping[str, str], cards: Sequence[Card]) -> Iterator[Finding]:
    if not runtimes:
        text = "there is neither Apptainer nor Podman, one of which --image needs"
        yield Finding("note", _SUBJECT, text, f"For jobs in images, {HOW_TO_GET_A_RUNTIME}.")
        return
    name, program = next(iter(runtimes.items()))
    yield Finding("ok", _SUBJECT, f"--image runs through {program}")
    if read_start("/proc/sys/user/max_user_namespaces", 32).strip() == b"0":
        text = "user namespaces are off, and a container without root needs one"
        yield Finding("note", _SUBJECT, text, "Have root raise the sysctl user.max_user_namespaces.")
    if name != PODMAN:
        return
    if not shutil.which("newuidmap"):
        text = "there is no newuidmap, which Podman needs without root"
        yield Finding("note", _SUBJECT, text, "Install the package uidmap or shadow-utils.")
    if not (shutil.which("catatonit") or glob.glob("/usr/lib*/podman/catatonit")):
        text = "there is no catatonit, through which Podman passes signals to a rank"
        yield Finding("note", _SUBJECT, text, "Install the package catatonit.")
    if any(card.vendor == "nvidia" and not card.simulated for card in cards) and not describes_nvidia_cards():
        text = "Podman cannot give a container a card, since no CDI file describes them"
        yield Finding("note", _SUBJECT, text, f"For jobs with --image and --gpu, {HOW_TO_DESCRIBE_CARDS}.")
