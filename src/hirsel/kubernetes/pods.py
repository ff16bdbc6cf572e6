"""This module asks the kubelet which pod holds which ids."""

from __future__ import annotations

import json
import os
import time
from typing import NamedTuple

import grpc

from hirsel.kubernetes.endpoint import identity_of
from hirsel.kubernetes.protocol import call, pod_resources
from hirsel.model.errors import Unavailable

WARM_UP = 15.0
"""A kubelet that has just started lists no pod until the API server has told it of them."""


class Holder(NamedTuple):
    namespace: str
    name: str
    container: str
    resource: str
    ids: frozenset[str]


class PodWatch:
    """This is a client of the kubelet's pod-resources API, which knows when its list can be trusted."""

    def __init__(self, path: str, plugin_dir: str) -> None:
        self._path, self.plugin_dir = path, plugin_dir
        self._kubelet: tuple[int, int] | None = None
        self._warm_at = 0.0

    def holders(self, resources: set[str]) -> tuple[list[Holder], bool]:
        """List the containers that hold any of these resources, and whether the list is sure to be whole."""
        kubelet, request = identity_of(self._path), pod_resources.ListPodResourcesRequest()
        try:
            listed = call(
                self._path, "/v1.PodResourcesLister/List", request, pod_resources.ListPodResourcesResponse, 5
            )
        except grpc.RpcError:
            self._kubelet = None
            raise Unavailable(
                f"{self._path} does not answer; until it does, no pod is shown, and no used slot goes back"
            ) from None
        held: dict[tuple[str, str, str, str], set[str]] = {}
        for pod in listed.pod_resources:
            for container in pod.containers:
                for each in container.devices:
                    if each.resource_name in resources:
                        key = pod.namespace, pod.name, container.name, each.resource_name
                        held.setdefault(key, set()).update(each.device_ids)
        now = time.monotonic()
        if kubelet != self._kubelet or kubelet != identity_of(self._path):
            self._kubelet, self._warm_at = kubelet, now + WARM_UP
        elif held:  # it has heard from the API server, which tells of all pods at once
            self._warm_at = min(self._warm_at, now + 1)
        return [Holder(*key, frozenset(ids)) for key, ids in sorted(held.items())], now >= self._warm_at


def recorded_ids(folder: str) -> list[tuple[str, str]] | None:
    """Return the resources and ids in the kubelet's own record, or `None` if that is not in the form known.

    Unlike the API, it has init containers, and is whole from the kubelet's start. It keeps a pod that has
    ended until a plugin next sends its list.
    """
    try:
        with open(os.path.join(folder, "kubelet_internal_checkpoint"), "rb") as file:
            entries = json.load(file)["Data"]["PodDeviceEntries"] or ()
        return [
            (each["ResourceName"], id) for each in entries for ids in each["DeviceIDs"].values() for id in ids
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
