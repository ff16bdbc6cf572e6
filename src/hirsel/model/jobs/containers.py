"""This module checks `--image` and `--mount`, and says which of a submitter's variables stay outside."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from hirsel.model.errors import BadRequest
from hirsel.model.images import parse_reference
from hirsel.model.jobs.spec import Container, Mount
from hirsel.model.text import quoted

MAX_MOUNTS = 100
HOST_VARIABLES = re.compile(
    r"(|MAN|INFO|C|LIBRARY_|PKG_CONFIG_|CLASS|MODULE|LOC)PATH|LD_\w+|PYTHON(PATH|HOME|USERBASE|STARTUP)"
    r"|VIRTUAL_ENV\w*|_?(CONDA|MAMBA|LMOD|XDG|SSH|DBUS|PYENV|LC)_\w+|CUDA_(HOME|PATH|ROOT)|JAVA_HOME"
    r"|HOME|SHELL|SHLVL|PS1|PROMPT_COMMAND|(BASH_)?ENV|OLDPWD|_|TMP(DIR)?|TEMP|LANG(UAGE)?|TERMINFO\w*"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
"""These describe the software and folders of the submitter's machine, so an image keeps its own."""


def is_path(image: str) -> bool:
    return image.startswith(("/", "./", "../")) or (image.endswith(".sif") and ":" not in image)


def parse_container(options: Mapping[str, Any], cwd: bytes) -> Container | None:
    """Return what the job's ranks run in. A relative path is taken from the job's folder."""
    image, mounts = options.get("image"), options.get("mount")
    if not wants_container(options):
        if mounts:
            raise BadRequest("--mount needs --image; a job with no image sees all of its node's folders")
        return None
    words = [] if mounts is None else mounts if isinstance(mounts, list | tuple) else [mounts]
    if len(words) > MAX_MOUNTS:
        raise BadRequest(f"--mount names {len(words):,} folders; the limit is {MAX_MOUNTS}")
    by_target: dict[bytes, Mount] = {}
    for word in words:
        mount = _mount(_text(word, "--mount"), cwd)
        if by_target.setdefault(mount.target, mount) != mount:
            raise BadRequest(f"--mount {quoted(word)} names a place that another --mount has taken")
    text = _text(image, "--image")
    name = _absolute(text, cwd) if is_path(text) else str(parse_reference(text)).encode()
    return Container(name, tuple(by_target.values()))


def wants_container(options: Mapping[str, Any]) -> bool:
    return options.get("image") not in (None, "none")


def digest_in(image: bytes) -> str | None:
    """Return the digest that an image's name states, if it does."""
    return None if image.startswith(b"/") else parse_reference(image.decode()).digest


def _mount(text: str, cwd: bytes) -> Mount:
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not all(parts) or (len(parts) == 2 and not parts[1].startswith("/")):
        raise BadRequest(
            f"--mount {quoted(text)} must be written like /data:/data or /data:/data:ro, "
            "where the second path is absolute"
        )
    source, target = _absolute(parts[0], cwd), _absolute(parts[-1], cwd)
    if target == b"/":
        raise BadRequest(f"--mount {quoted(text)} would hide the whole image")
    return Mount(source, target, mode == "ro")


def _text(value: object, flag: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) < 4096 or re.search("[\0\r\n\ud800-\udfff]", value):
        raise BadRequest(f"{flag} {quoted(value)} must be one line of 1 to 4,095 characters of Unicode")
    return value


def _absolute(path: str, cwd: bytes) -> bytes:
    return b"/" + posixpath.normpath(posixpath.join(cwd, path.encode())).lstrip(b"/")
