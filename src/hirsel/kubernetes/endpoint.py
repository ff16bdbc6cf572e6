"""This module serves one resource's socket, and registers it with whichever kubelet runs now."""

from __future__ import annotations

import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from hirsel.home.files import remove_file
from hirsel.kubernetes.protocol import VERSION, call, plugin
from hirsel.kubernetes.service import Service
from hirsel.model.errors import BadRequest, Unavailable

KUBELET_SOCKET = "kubelet.sock"
_LONGEST_PATH = 107
_UNWATCHED_TIMEOUT = 5.0
_THREADS = 32


def socket_path(folder: str, resource: str) -> str:
    path = os.path.join(folder, f"hirsel-{zlib.crc32(resource.encode()):08x}.sock")
    if len(os.fsencode(path)) > _LONGEST_PATH:
        raise BadRequest(
            f"{folder} is too long a path for a socket; the limit is {_LONGEST_PATH} bytes with its name"
        )
    return path


def identity_of(path: str) -> tuple[int, int] | None:
    """Return what tells a socket from a later one of the same name, which may well get the same inode."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class Endpoint:
    """An endpoint is one resource's gRPC server, which is started again whenever the kubelet is."""

    def __init__(self, service: Service, folder: str) -> None:
        self._service, self._path = service, socket_path(folder, service.resource)
        self._kubelet = os.path.join(folder, KUBELET_SOCKET)
        self._server: Any = None
        self._socket: tuple[int, int] | None = None
        self._registered: tuple[object, ...] | None = None

    def ensure_registered(self) -> bool:
        """Serve and register if need be, and say whether it did. Raises while there is no kubelet."""
        service = self._service
        now = identity_of(self._kubelet), service.options()
        unwatched = (
            not service.watchers and time.monotonic() - (service.left_at or float("inf")) > _UNWATCHED_TIMEOUT
        )
        # A kubelet that starts deletes the plugins' sockets. It refuses one that it is still connected to.
        if (
            self._socket is None
            or identity_of(self._path) != self._socket
            or self._registered not in (None, now)
            or unwatched
        ):
            self._serve()
        if self._registered is not None:
            return False
        if now[0] is None:
            raise Unavailable(f"waiting for the kubelet: there is no {self._kubelet}")
        request = plugin.RegisterRequest(
            version=VERSION,
            endpoint=os.path.basename(self._path),
            resource_name=service.resource,
            options=now[1],
        )
        try:
            call(self._kubelet, f"/{VERSION}.Registration/Register", request, plugin.Empty, 10)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise Unavailable(f"waiting for the kubelet: {self._kubelet} does not answer") from None
            raise Unavailable(f"the kubelet does not take {service.resource}: {error.details()}") from None
        self._registered, service.left_at = now, None
        return True

    def close(self) -> None:
        if self._server is not None:
            self._server.stop(0).wait()
            remove_file(self._path)
        self._server = self._socket = self._registered = self._service.left_at = None

    def _serve(self) -> None:
        self.close()
        folder = os.path.dirname(self._path)
        if not os.path.isdir(folder):
            raise Unavailable(f"waiting for the kubelet: there is no {folder}")
        if not os.access(folder, os.W_OK):
            raise Unavailable(
                f"this user may not write to {folder}, so the plugin cannot serve; it needs root"
            )
        server = grpc.server(ThreadPoolExecutor(_THREADS), [self._service.handler()])
        try:
            remove_file(self._path)
            server.add_insecure_port(f"unix:{self._path}")
            server.start()
            self._server = server
            os.chmod(self._path, 0o666)  # the kubelet may be another user, and its folder keeps others out
        except (OSError, RuntimeError) as error:
            raise Unavailable(f"cannot serve on {self._path}: {error}") from None
        self._socket = identity_of(self._path)
