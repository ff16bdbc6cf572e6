"""This module has the messages in use of the device plugin API (v1beta1) and the pod-resources API (v1).

Their classes are built here from names and numbers, so no code is generated, and none can fall out of step
with the installed protobuf.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
MAX_MESSAGE_BYTES = 4 * 2**20
"""The kubelet takes no larger message."""

# For each field, its number and type. A list is a repeated field.
Fields = dict[str, tuple[int, str | list[str]]]

DEVICE_PLUGIN: dict[str, Fields] = {
    "Empty": {},
    "DevicePluginOptions": {
        "pre_start_required": (1, "bool"),
        "get_preferred_allocation_available": (2, "bool"),
    },
    "RegisterRequest": {
        "version": (1, "string"),
        "endpoint": (2, "string"),
        "resource_name": (3, "string"),
        "options": (4, "DevicePluginOptions"),
    },
    "Device": {"ID": (1, "string"), "health": (2, "string")},
    "ListAndWatchResponse": {"devices": (1, ["Device"])},
    "ContainerPreferredAllocationRequest": {
        "available_deviceIDs": (1, ["string"]),
        "must_include_deviceIDs": (2, ["string"]),
        "allocation_size": (3, "int32"),
    },
    "PreferredAllocationRequest": {"container_requests": (1, ["ContainerPreferredAllocationRequest"])},
    "ContainerPreferredAllocationResponse": {"deviceIDs": (1, ["string"])},
    "PreferredAllocationResponse": {"container_responses": (1, ["ContainerPreferredAllocationResponse"])},
    "ContainerAllocateRequest": {"devices_ids": (1, ["string"])},
    "AllocateRequest": {"container_requests": (1, ["ContainerAllocateRequest"])},
    "CDIDevice": {"name": (1, "string")},
    # On the wire, a map is a list of such pairs.
    "EnvsEntry": {"key": (1, "string"), "value": (2, "string")},
    "DeviceSpec": {"container_path": (1, "string"), "host_path": (2, "string"), "permissions": (3, "string")},
    "ContainerAllocateResponse": {
        "envs": (1, ["EnvsEntry"]),
        "devices": (3, ["DeviceSpec"]),
        "cdi_devices": (5, ["CDIDevice"]),
    },
    "AllocateResponse": {"container_responses": (1, ["ContainerAllocateResponse"])},
    "PreStartContainerRequest": {"devices_ids": (1, ["string"])},
    "PreStartContainerResponse": {},
}
POD_RESOURCES: dict[str, Fields] = {
    "ListPodResourcesRequest": {},
    "ContainerDevices": {"resource_name": (1, "string"), "device_ids": (2, ["string"])},
    "ContainerResources": {"name": (1, "string"), "devices": (2, ["ContainerDevices"])},
    "PodResources": {
        "name": (1, "string"),
        "namespace": (2, "string"),
        "containers": (3, ["ContainerResources"]),
    },
    "ListPodResourcesResponse": {"pod_resources": (1, ["PodResources"])},
}


def _classes(package: str, messages: dict[str, Fields]) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, (number, written) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if isinstance(written, list) else field.LABEL_OPTIONAL
            kind = written[0] if isinstance(written, list) else written
            if kind in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    built = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return SimpleNamespace(
        **{n: message_factory.GetMessageClass(d) for n, d in built.message_types_by_name.items()}
    )


plugin = _classes(VERSION, DEVICE_PLUGIN)
pod_resources = _classes("v1", POD_RESOURCES)


def dial(path: str) -> Any:
    # Some servers refuse the authority that grpcio makes of a socket's path.
    options = [
        ("grpc.default_authority", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's back-off
        ("grpc.max_receive_message_length", 16 * MAX_MESSAGE_BYTES),
    ]
    return grpc.insecure_channel(f"unix:{path}", options)


def call(path: str, method: str, request: Any, answer: Any, timeout: float) -> Any:
    """Make one call on a connection of its own, since the kubelet may have been replaced since the last."""
    with dial(path) as channel:
        stub = channel.unary_unary(method, type(request).SerializeToString, answer.FromString)
        return stub(request, timeout=timeout)
