"""This module reads NCCL's config files, whose settings a variable from Hirsel would override."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from collections.abc import Mapping

_SITE_CONFIG = b"/etc/nccl.conf"
_MOST_BYTES = 2**20


def is_configured(name: bytes, env: Mapping[bytes, bytes], cwd: bytes) -> bool:
    """Whether a file that NCCL reads in a rank with this environment sets the variable."""
    homes = {env.get(b"HOME", b"")}
    with contextlib.suppress(KeyError):
        homes.add(os.fsencode(pwd.getpwuid(os.getuid()).pw_dir))
    named = env.get(b"NCCL_CONF_FILE")
    own = [os.path.join(cwd, named)] if named else [home + b"/.nccl.conf" for home in homes if home]
    setting = re.compile(b"^" + re.escape(name) + b"=", re.MULTILINE)
    return any(setting.search(_contents(path)) for path in (*own, _SITE_CONFIG))


def _contents(path: bytes) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(_MOST_BYTES) or b""
    except OSError:
        return b""
