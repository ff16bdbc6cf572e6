"""This module answers the kubelet's calls. It never waits for the pool."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from hirsel.config.kubernetes import KubernetesSettings
from hirsel.kubernetes import allocation
from hirsel.kubernetes.inventory_store import InventoryStore
from hirsel.kubernetes.protocol import VERSION, plugin
from hirsel.kubernetes.slots import Slot
from hirsel.model.errors import BadRequest, Conflict, HirselError


class Service:
    """This is the DevicePlugin gRPC service of one resource, which answers from the inventory."""

    def __init__(self, resource: str, store: InventoryStore, settings: KubernetesSettings) -> None:
        self.resource, self._store, self._settings = resource, store, settings
        self.watchers = 0
        self.left_at: float | None = None
        """This is when the last watcher went."""

    def handler(self) -> Any:
        methods = {
            "GetDevicePluginOptions": _unary(plugin.Empty, lambda _: self.options()),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(
                self._watch, plugin.Empty.FromString, _encode
            ),
            "GetPreferredAllocation": _unary(plugin.PreferredAllocationRequest, self._prefer),
            "Allocate": _unary(plugin.AllocateRequest, self._allocate),
            "PreStartContainer": _unary(plugin.PreStartContainerRequest, self._pre_start),
        }
        return grpc.method_handlers_generic_handler(f"{VERSION}.DevicePlugin", methods)

    def options(self) -> Any:
        """Ask for a check before each start only for MIG, since no restart then works without the plugin."""
        with self._store.changed:
            mig = any(
                slot.is_mig for slot in self._store.inventory.slots.values() if slot.resource == self.resource
            )
        return plugin.DevicePluginOptions(pre_start_required=mig, get_preferred_allocation_available=True)

    def _watch(self, _: Any, context: Any) -> Iterator[Any]:
        store, inventory, sent = self._store, self._store.inventory, None

        def leave() -> None:
            with store.changed:
                self.watchers, self.left_at = self.watchers - 1, time.monotonic()
                store.changed.notify_all()

        with store.changed:
            self.watchers += context.add_callback(leave)
        while True:
            with store.changed:
                while context.is_active() and (inventory.revision, inventory.listing(self.resource)) == sent:
                    store.changed.wait()
                sent = inventory.revision, inventory.listing(self.resource)
                slots = [
                    (inventory.slots[name], "Healthy" if sound else "Unhealthy") for name, sound in sent[1]
                ]
            if not context.is_active():
                return
            devices = [plugin.Device(ID=id, health=health) for slot, health in slots for id in slot.ids()]
            yield plugin.ListAndWatchResponse(devices=devices)

    def _prefer(self, request: Any) -> Any:
        answer = plugin.PreferredAllocationResponse()
        for each in _containers(request):
            ids = each.available_deviceIDs[:], each.must_include_deviceIDs[:]
            with self._store.changed:
                chosen = allocation.prefer(self._store.inventory, self.resource, *ids, each.allocation_size)
            answer.container_responses.add(deviceIDs=chosen)
        return answer

    def _allocate(self, request: Any) -> Any:
        answer = plugin.AllocateResponse()
        slots: list[Slot] = []
        with self._store.changing() as inventory:
            for ids in (each.devices_ids[:] for each in _containers(request)):
                counts = allocation.slots_of(inventory, self.resource, ids)
                allocation.check_one_card(counts)
                allocation.check_usable(inventory, list(counts))
                slices = allocation.slices_of(counts)
                response = allocation.container_response(self.resource, ids, slices, self._settings)
                answer.container_responses.add(**response)
                slots += counts
            inventory.give(slots, time.monotonic())
        return answer

    def _pre_start(self, request: Any) -> Any:
        with self._store.changed:
            slots = allocation.slots_of(self._store.inventory, self.resource, request.devices_ids[:])
            allocation.check_usable(self._store.inventory, list(slots), replied=True)
        return plugin.PreStartContainerResponse()


def _containers(request: Any) -> Any:
    if not request.container_requests:
        raise BadRequest("the request names no container")
    return request.container_requests


def _unary(kind: Any, answer: Callable[[Any], Any]) -> Any:
    def handle(request: Any, context: Any) -> Any:
        try:
            return answer(request)
        except Conflict as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except BadRequest as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except HirselError as error:
            context.abort(grpc.StatusCode.INTERNAL, str(error))

    return grpc.unary_unary_rpc_method_handler(handle, kind.FromString, _encode)


def _encode(message: Any) -> bytes:
    return bytes(message.SerializeToString())
