"""This module decides which requests come from the dashboard's own page.

The key travels in a header and never in a cookie, which a browser would give to every port of the host.
"""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from hirsel.model.errors import BadRequest, Denied, Unidentified
from hirsel.model.text import quoted

KEY_HEADER = "X-Hirsel-Key"
"""The header is not Authorization, which a proxy in front may need for itself."""


def address_in(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return found.is_loopback if (found := address_in(host)) else host.lower() == "localhost"


def parse_url(text: str) -> str:
    if not re.fullmatch(r"https?://([-\w.]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?(/[^\s?#]*)?", text, re.I | re.A):
        raise BadRequest(f"--url {quoted(text)} must be like https://lab.example.org/hirsel/")
    return text.removesuffix("/") + "/"


class Guard:
    """The checks of a request's host, origin and key. Each raises if it fails."""

    def __init__(self, key: str, names: Iterable[str], url: str | None) -> None:
        self._key, public = key.encode(), urlsplit(url or "")
        self._names = {name.lower() for name in ("localhost", *names, public.hostname) if name}
        self._origin = url and f"{public.scheme}://{public.netloc}".lower()

    def check_host(self, host: str) -> None:
        """Refuse a foreign name, which another site may point here. Any port will do, for tunnels' sake."""
        name = re.sub(r":[0-9]*$", "", host.lower()).strip("[]")
        if name not in self._names and not address_in(name):
            raise Denied(
                f"this dashboard does not go by the name {quoted(name)}; "
                "start it with --url and the address that you use for it"
            )

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Refuse other sites' pages. Sec-Fetch-Site counts first, since a proxy may rewrite the host."""
        site, origin = headers.get("Sec-Fetch-Site"), headers.get("Origin", "").lower()
        own = (f"{scheme}://{headers.get('Host', '').lower()}" for scheme in ("http", "https"))
        if site not in ("same-origin", "none") if site else origin not in ("", self._origin, *own):
            raise Denied("another site's page may not use this dashboard")

    def check_key(self, headers: Mapping[str, str]) -> None:
        if not hmac.compare_digest(headers.get(KEY_HEADER, "").encode(errors="replace"), self._key):
            raise Unidentified("open the link that `hirsel dashboard` prints, which signs you in")
