"""This module finds out which of a guest's devices the host lacks, and which it may yet be given."""

from __future__ import annotations

import os
from collections.abc import Iterable
from glob import glob

from msgspec.structs import replace

from hirsel.home.layout import sysfs_root
from hirsel.model.guests import Guest


def on_this_host(guests: Iterable[Guest], etc: str = "/etc") -> tuple[Guest, ...]:
    """Return the guests with `absent` and `may_be_made` filled in.

    libvirt runs its hooks before a guest starts, and nothing but running one shows what it makes.
    """
    hooks = [*glob("libvirt/hooks/qemu", root_dir=etc), *glob("libvirt/hooks/qemu.d/*", root_dir=etc)]
    hooked = any(os.access(os.path.join(etc, hook), os.X_OK) for hook in hooks)
    in_mdevctl = {os.path.basename(path).lower() for path in glob("mdevctl.d/*/*", root_dir=etc)}
    return tuple(
        replace(
            guest,
            absent=tuple(device for device in guest.defined if not _exists(device)),
            may_be_made=tuple(device for device in guest.defined if hooked or device in in_mdevctl),
        )
        for guest in guests
    )


def _exists(device: str) -> bool:
    return os.path.exists(f"{sysfs_root()}/bus/{'pci' if ':' in device else 'mdev'}/devices/{device}")
