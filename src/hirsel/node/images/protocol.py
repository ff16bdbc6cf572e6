"""A keeper and the helper that fetches an image exchange these messages, as lines of JSON.

The keeper sends a `Request`, and after a `Found` the digest that the job is pinned to. Closing the helper's
standard input cancels its work.
"""

from __future__ import annotations

from msgspec import Struct


class Request(Struct):
    image: str
    digest: str | None
    runtime: str
    program: str
    cache: str
    """This is the folder of the images that are kept outside Podman's own store."""
    in_use: list[str]
    """Ranks run in these images, so they are not pruned."""


class Found(Struct, tag=True):
    """The image's tag has this digest now."""

    digest: str


class Working(Struct, tag=True):
    text: str


class Fetched(Struct, tag=True):
    """The runtime can now start the image by this name or path."""

    source: str


class Failed(Struct, tag=True):
    problem: str


Answer = Found | Working | Fetched | Failed
