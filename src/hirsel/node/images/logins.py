"""This module reads what a user has told Podman, Apptainer or Docker about a registry."""

from __future__ import annotations

import base64
import contextlib
import glob
import ipaddress
import json
import os
import subprocess
import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

from hirsel.model.images import DOCKER_HUB, Reference

_HELPER_TIMEOUT = 20.0


class Login(NamedTuple):
    """This is a user's name and password at a registry, and where they were found."""

    user: str
    password: str
    origin: str

    @property
    def encoded(self) -> str:
        return base64.b64encode(os.fsencode(f"{self.user}:{self.password}")).decode()


def find_login(reference: Reference) -> Login | None:
    """Return the first login for the image, whichever of the three programs stored it."""
    if password := os.environ.get("APPTAINER_DOCKER_PASSWORD"):
        return Login(os.environ.get("APPTAINER_DOCKER_USERNAME", ""), password, "APPTAINER_DOCKER_PASSWORD")
    for path in _login_files():
        unusable = OSError, ValueError, LookupError, TypeError, AttributeError, subprocess.SubprocessError
        with contextlib.suppress(*unusable), open(path, encoding="utf-8-sig") as file:
            if login := _login_in(json.load(file), reference, path):
                return login
    return None


def _login_files() -> Iterator[str]:
    env, uid = os.environ, os.geteuid()
    yield from filter(None, map(env.get, ("REGISTRY_AUTH_FILE", "APPTAINER_AUTH_FILE")))
    for folder in (env.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}", _config_folder()):
        yield f"{folder}/containers/auth.json"
    yield f"/run/containers/{uid}/auth.json"
    yield f"{env.get('APPTAINER_CONFIGDIR') or os.path.expanduser('~/.apptainer')}/docker-config.json"
    yield f"{env.get('DOCKER_CONFIG') or os.path.expanduser('~/.docker')}/config.json"


def _config_folder() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _login_in(config: dict[str, Any], reference: Reference, path: str) -> Login | None:
    """Take the entry for the longest part of the image's name, from the file or a credential helper."""
    helper = config.get("credHelpers", {}).get(reference.registry)
    keys = [key for key in config.get("auths", {}) if f"{reference.name}/".startswith(f"{_scope(key)}/")]
    key = max(keys, key=lambda key: len(_scope(key)), default=None)
    if not helper and key and (encoded := config["auths"][key].get("auth")):
        user, _, password = os.fsdecode(base64.b64decode(encoded)).partition(":")
        return Login(user, password, path)
    if helper := helper or (key and config.get("credsStore")):
        program, asked = f"docker-credential-{helper}", (key or reference.registry).encode()
        done = subprocess.run([program, "get"], input=asked, capture_output=True, timeout=_HELPER_TIMEOUT)
        answer = json.loads(done.stdout)
        return Login(answer["Username"], answer["Secret"], program)
    return None


def _scope(key: str) -> str:
    if "://" in key:
        key = key.split("/")[2]
    return DOCKER_HUB if key in ("index.docker.io", "registry-1.docker.io") else key


def is_insecure(registry: str) -> bool:
    """Say whether a registry may do without TLS: it is on loopback, or `registries.conf` says so."""
    host = registry.rpartition(":")[0].strip("[]") if ":" in registry.rpartition("]")[2] else registry
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback:
            return True
    paths = [os.environ.get("CONTAINERS_REGISTRIES_CONF", "")]
    for folder in (f"{_config_folder()}/containers", "/etc/containers"):
        paths += [f"{folder}/registries.conf", *glob.glob(f"{glob.escape(folder)}/registries.conf.d/*.conf")]
    for path in paths:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError), open(path, "rb") as file:
            entries = tomllib.load(file).get("registry", [])
            if any(each.get("insecure") and each.get("location") == registry for each in entries):
                return True
    return False


def authorities(registry: str) -> list[str]:
    """List the certificates that have been installed for this registry alone."""
    folders = f"{_config_folder()}/containers", "/etc/containers", "/etc/docker"
    return [
        path for each in folders for path in glob.glob(glob.escape(f"{each}/certs.d/{registry}/") + "*.crt")
    ]
