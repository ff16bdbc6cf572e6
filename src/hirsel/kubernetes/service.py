"""The DevicePlugin service of one resource. It never waits for the pool."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from hirsel.config.kubernetes import KubernetesSettings
from hirsel.kubernetes import allocation
from hirsel.kubernetes.inventory_store import Desk
from hirsel.kubernetes.protocol import VERSION, plugin
from hirsel.kubernetes.slots import Slot
from hirsel.model.errors import BadRequest, Conflict, HirselError


class Service:
    def __init__(self, resource: str, desk: Desk, settings: KubernetesSettings) -> None:
        self.resource, self._desk, self._settings = resource, desk, settings
        self.watchers = 0
        self.left_at: float | None = None
        """When the last watcher went."""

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
        """A check before each start stops containers restarting without the plugin, so only MIG has it."""
        with self._desk.changed:
            mig = any(
                slot.is_mig for slot in self._desk.shelf.slots.values() if slot.resource == self.resource
            )
        return plugin.DevicePluginOptions(pre_start_required=mig, get_preferred_allocation_available=True)

    def _watch(self, _: Any, context: Any) -> Iterator[Any]:
        desk, sent = self._desk, None

        def leave() -> None:
            with desk.changed:
                self.watchers, self.left_at = self.watchers - 1, time.monotonic()
                desk.changed.notify_all()

        with desk.changed:
            self.watchers += context.add_callback(leave)
        while True:
            with desk.changed:
                while context.is_active() and (desk.shelf.edition, desk.shelf.listing(self.resource)) == sent:
                    desk.changed.wait()
                sent = desk.shelf.edition, desk.shelf.listing(self.resource)
                slots = [
                    (desk.shelf.slots[name], "Healthy" if sound else "Unhealthy") for name, sound in sent[1]
                ]
            if not context.is_active():
                return
            devices = [plugin.Device(ID=id, health=health) for slot, health in slots for id in slot.ids()]
            yield plugin.ListAndWatchResponse(devices=devices)

    def _prefer(self, request: Any) -> Any:
        answer = plugin.PreferredAllocationResponse()
        for each in _containers(request):
            ids = each.available_deviceIDs[:], each.must_include_deviceIDs[:]
            with self._desk.changed:
                chosen = allocation.prefer(self._desk.shelf, self.resource, *ids, each.allocation_size)
            answer.container_responses.add(deviceIDs=chosen)
        return answer

    def _allocate(self, request: Any) -> Any:
        answer = plugin.AllocateResponse()
        slots: list[Slot] = []
        with self._desk.changing() as shelf:
            for ids in (each.devices_ids[:] for each in _containers(request)):
                counts = allocation.slots_of(shelf, self.resource, ids)
                allocation.check_one_card(counts)
                allocation.check_usable(shelf, list(counts))
                slices = allocation.slices_of(counts)
                variables = allocation.variables(self.resource, ids, slices, self._settings)
                cdi_devices = self._settings.cdi_devices([each.uuid for each in slices])
                answer.container_responses.add(
                    envs=[{"key": key, "value": value} for key, value in variables.items()],
                    cdi_devices=[{"name": name} for name in cdi_devices],
                )
                slots += counts
            shelf.give(slots, time.monotonic())
        return answer

    def _pre_start(self, request: Any) -> Any:
        with self._desk.changed:
            slots = allocation.slots_of(self._desk.shelf, self.resource, request.devices_ids[:])
            allocation.check_usable(self._desk.shelf, list(slots), replied=True)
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
