"""This module asks a registry for a tag's digest and an image's size, which no runtime tells without a pull.

It speaks the part of the OCI distribution protocol that serves manifests. The runtimes fetch the layers.
"""

from __future__ import annotations

import hashlib
import http.client
import json
import os
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from email.message import Message

from hirsel.model.errors import HirselError
from hirsel.model.images import DIGEST, DOCKER_HUB, Reference
from hirsel.node.images.logins import authorities, find_login, is_insecure

_TIMEOUT = 30.0
_MAX_MANIFEST_BYTES = 4 * 2**20
_KINDS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Registry:
    """This is a client of the registry that holds one image. Its errors name their cause."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.login, self.insecure = find_login(reference), is_insecure(reference.registry)
        self.scheme = "https"
        self._authorization: str | None = None

    def digest(self) -> str:
        """Return the digest that the tag has now. Docker Hub counts no HEAD towards its limit on pulls."""
        assert self._reference.tag is not None
        headers, _ = self._manifest(self._reference.tag, "HEAD")
        if DIGEST.fullmatch(digest := headers.get("Docker-Content-Digest", "")):
            return digest
        return f"sha256:{hashlib.sha256(self._manifest(self._reference.tag, 'GET')[1]).hexdigest()}"

    def size(self, digest: str) -> int | None:
        """Return the bytes of the layers that this machine would download."""
        machine = _ARCHITECTURES.get(os.uname().machine, os.uname().machine)
        try:
            manifest = json.loads(self._manifest(digest, "GET")[1])
            for each in manifest.get("manifests", ()):
                platform = each.get("platform", {})
                if (platform.get("os"), platform.get("architecture")) == ("linux", machine):
                    manifest = json.loads(self._manifest(each["digest"], "GET")[1])
                    break
            return sum(int(layer["size"]) for layer in manifest["layers"])
        except (ValueError, LookupError, TypeError, AttributeError):
            return None

    def _manifest(self, version: str, method: str) -> tuple[Message, bytes]:
        registry = self._reference.registry
        try:
            try:
                return self._ask(version, method)
            except urllib.error.HTTPError as refusal:
                if refusal.code != 401 or not self._authorize(refusal.headers.get("WWW-Authenticate", "")):
                    raise
                return self._ask(version, method)
        except urllib.error.HTTPError as error:
            raise HirselError(self._explain(error)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or error
            raise HirselError(
                f"cannot reach the registry {registry}: {getattr(cause, 'strerror', None) or cause}"
            ) from None

    def _ask(self, version: str, method: str) -> tuple[Message, bytes]:
        registry, repository, *_ = self._reference
        host = "registry-1.docker.io" if registry == DOCKER_HUB else registry
        url = f"{self.scheme}://{host}/v2/{repository}/manifests/{urllib.parse.quote(version, ':')}"
        try:
            return self._open(url, method, self._authorization)
        except urllib.error.URLError as error:
            if not (self.insecure and self.scheme == "https" and isinstance(error.reason, ssl.SSLError)):
                raise
        self.scheme = "http"
        return self._ask(version, method)

    def _open(self, url: str, method: str, authorization: str | None) -> tuple[Message, bytes]:
        request = urllib.request.Request(url, headers={"Accept": ", ".join(_KINDS)}, method=method)
        if authorization:
            request.add_unredirected_header("Authorization", authorization)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        else:
            context.load_default_certs()
            for path in authorities(self._reference.registry):
                context.load_verify_locations(path)
        direct = [urllib.request.ProxyHandler({})] if self.insecure else []
        opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=context), *direct)
        with opener.open(request, timeout=_TIMEOUT) as answer:
            return answer.headers, answer.read(_MAX_MANIFEST_BYTES)

    def _authorize(self, challenge: str) -> bool:
        """Meet the registry's challenge, and say whether there is now something to show it."""
        basic = self.login and f"Basic {self.login.encoded}"
        if not challenge.lower().startswith("bearer "):
            self._authorization = basic
            return basic is not None
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.get("realm", "")
        if not realm.startswith(("https://", f"{self.scheme}://")):
            return False
        query = {
            "service": fields.get("service", ""),
            "scope": f"repository:{self._reference.repository}:pull",
        }
        url = realm + "?&"["?" in realm] + urllib.parse.urlencode(query)
        answer = json.loads(self._open(url, "GET", basic)[1])
        self._authorization = f"Bearer {answer.get('token') or answer.get('access_token')}"
        return True

    def _explain(self, error: urllib.error.HTTPError) -> str:
        image, registry = self._reference, self._reference.registry
        advice = f"`podman login {registry}` or `apptainer registry login docker://{registry}` on the node"
        if error.code == 404:
            return f"there is no image {image}"
        if error.code in (401, 403) and self.login:
            return (
                f"{registry} refused the login of {self.login.user} from {self.login.origin} for {image}; "
                f"check the image's name, or log in again with {advice}"
            )
        if error.code in (401, 403):
            return f"{registry} wants a login for {image}, or has no such image; log in with {advice}"
        return f"the registry {registry} answered {error.code} {error.reason} for {image}"
