"""This module holds the Python API for offerings, leases and guests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from hirsel.model.errors import NotFound, did_you_mean
from hirsel.model.text import quoted

View = dict[str, Any]


class Leasing(ABC):
    """This is a mixin of `Pool`. Each answer is what the matching command prints with `--json`."""

    @abstractmethod
    def request(self, method: str, path: str, body: Any = None, timeout: float | None = None) -> Any: ...

    def offerings(self, *names: str) -> list[View]:
        """Return all offerings, or those named, each with its `used` and `max`."""
        views = {view["name"]: view for view in self.request("GET", "/v1/offerings")["offerings"]}
        return [view for name in names or views for view in _called(name, views)]

    def add_offering(self, name: str, **fields: Any) -> View:
        """Define an offering. `fields` are the options of `hirsel offering add`."""
        return self._post(f"/v1/offerings/{path_word(name)}", fields)

    def remove_offering(self, name: str) -> None:
        self._post(f"/v1/offerings/{path_word(name)}/remove", {})

    def lease(self, offering: str, **options: Any) -> View:
        """Take a slice until it is released. `options` are those of `hirsel lease`."""
        return self._post("/v1/leases", {"offering": offering} | options)

    def release(self, id: str, force: bool = False) -> View:
        return self._post(f"/v1/leases/{path_word(id)}/release", {"force": force})

    def leases(self) -> list[View]:
        return list(self.request("GET", "/v1/leases")["leases"])

    def attach(self, guest: str, offering: str, **options: Any) -> View:
        return self._post("/v1/guests/attach", {"guest": guest, "offering": offering} | options)

    def detach(self, guest: str, **options: Any) -> View:
        return self._post("/v1/guests/detach", {"guest": guest} | options)

    def guests(self) -> list[View]:
        return list(self.request("GET", "/v1/guests", None, None)["guests"])

    def _post(self, path: str, body: View) -> View:
        """Send a request with no timeout, since the controller has its own deadline for the node."""
        return dict(self.request("POST", path, body, None))


def _called(name: str, views: dict[str, View]) -> list[View]:
    """Return the offering of this name, or else the vGPU types that have it."""
    from hirsel.model.gpus.partitions import short_name

    if name.lower() in views:
        return [views[name.lower()]]
    types = (view for view in views.values() if view["source"] == "found" and view["vgpu"])
    if found := [x for x in types if x["vgpu"]["name"] and short_name(x["vgpu"]["name"]) == short_name(name)]:
        return found
    raise NotFound(f"there is no offering {quoted(name)}{did_you_mean(name, views)}")


def path_word(text: str) -> str:
    from urllib.parse import quote

    return quote(str(text), safe="", errors="backslashreplace") or "%20"
