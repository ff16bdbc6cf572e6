"""This module reads the name of an image in a registry, as Docker, Podman and Apptainer all write it."""

from __future__ import annotations

import re
from typing import NamedTuple

from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
HOW_TO_GET_A_RUNTIME = "install Apptainer or Podman where the PATH of `hirsel up` or `hirsel join` finds it"

_REGISTRY = re.compile(r"([A-Za-z0-9][-A-Za-z0-9.]*|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?")
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_NAME = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[-\w.]{{0,127}}))?(?:@({DIGEST.pattern}))?", re.ASCII)
_LONGEST = 512


class Reference(NamedTuple):
    """A reference names an image in full. It has a tag, a digest or both."""

    registry: str
    repository: str
    tag: str | None
    digest: str | None

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def is_local(self) -> bool:
        """Podman gives the registry `localhost` to an image that was built here and is in no registry."""
        return self.registry == "localhost"

    def __str__(self) -> str:
        return self.name + (f":{self.tag}" if self.tag else "") + (f"@{self.digest}" if self.digest else "")


def parse_reference(text: str) -> Reference:
    """Parse `[docker://][REGISTRY/]NAME[:TAG][@DIGEST]`. A name with no registry is Docker Hub's."""
    rest, registry = text.removeprefix("docker://"), DOCKER_HUB
    first, slash, after = rest.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        registry, rest = first, after
    if len(text) > _LONGEST or not _REGISTRY.fullmatch(registry) or not (found := _NAME.fullmatch(rest)):
        raise BadRequest(
            f"--image {quoted(text)} is neither an image's name, such as docker.io/library/python:3.12, "
            "nor the path of a SIF file or a folder, such as ./env.sif"
        )
    repository, tag, digest = found.groups()
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry.lower(), repository, tag or (None if digest else "latest"), digest)
