"""This module reads NCCL's config files, whose settings a variable from Hirsel would override."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from collections.abc import Mapping

from hirsel.node.keeper.reading import read_start

_SITE_CONFIG = b"/etc/nccl.conf"
_MOST_BYTES = 2**20


def is_configured(name: bytes, env: Mapping[bytes, bytes], cwd: bytes) -> bool:
    """Say whether a file that NCCL reads in a rank with this environment sets the variable."""
    homes = {env.get(b"HOME", b"")}
    with contextlib.suppress(KeyError):
        homes.add(os.fsencode(pwd.getpwuid(os.getuid()).pw_dir))
    named = env.get(b"NCCL_CONF_FILE")
    own = [os.path.join(cwd, named)] if named else [home + b"/.nccl.conf" for home in homes if home]
    setting = re.compile(b"^" + re.escape(name) + b"=", re.MULTILINE)
    return any(setting.search(read_start(path, _MOST_BYTES)) for path in (*own, _SITE_CONFIG))
