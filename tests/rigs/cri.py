"""A stand-in container runtime: it runs nothing, and remembers what the kubelet asked for.

    python -m rigs.cri KUBELET SOCKET CDI_FOLDER...

Each line of its input is a JSON list, a method of `Controls` and its arguments, and gets a line of JSON in
reply. It ends with its input.
"""

import contextlib
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import yaml
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass

from rigs import kube_protocols

_POD_NAME = "io.kubernetes.pod.name"
_IMAGE = {"id": "sha256:" + "0" * 64, "size": 1}
_CREATED, _RUNNING, _EXITED = "CONTAINER_CREATED", "CONTAINER_RUNNING", "CONTAINER_EXITED"
_READY, _NOT_READY = "SANDBOX_READY", "SANDBOX_NOTREADY"


class NotFound(Exception):
    pass


class Unresolvable(Exception):
    pass


def cdi_names(folders):
    """The names that containerd and CRI-O resolve. Two files of one folder that list a name cancel it."""
    resolved = set()
    for folder in folders:
        names = []
        for path in (*Path(folder).glob("*.json"), *Path(folder).glob("*.yaml")):
            with contextlib.suppress(OSError, yaml.YAMLError, KeyError, TypeError):
                spec = yaml.safe_load(path.read_text())
                if spec["cdiVersion"] and all(device["containerEdits"] for device in spec["devices"]):
                    names += [f"{spec['kind']}={device['name']}" for device in spec["devices"]]
        resolved = (resolved - set(names)) | {name for name in names if names.count(name) == 1}
    return resolved


class _ById(dict):
    def __missing__(self, key):
        raise NotFound(key)


def _pick(source, *names):
    return {name: source[name] for name in names if name in source}


def _new(table, config, **fields):
    key = os.urandom(32).hex()
    described = _pick(config, "metadata", "labels", "annotations", "image")
    table[key] = {"id": key, "created_at": time.time_ns(), **described, **fields}
    return table[key]


def _selected(table, request, default_state=None):
    """What a request's filter lets through. A state whose number is 0 arrives as an empty message."""
    wanted = request.get("filter", {})
    exact = _pick(wanted, "id", "pod_sandbox_id")
    if "state" in wanted:
        exact["state"] = wanted["state"].get("state", default_state)
    return [
        entry
        for entry in table.values()
        if exact.items() <= entry.items()
        and wanted.get("label_selector", {}).items() <= entry.get("labels", {}).items()
    ]


def _end(container, code, reason):
    if container["state"] != _EXITED:
        container.update(state=_EXITED, finished_at=time.time_ns(), exit_code=code, reason=reason)


class Runtime:
    """Has a method for each call that it answers, from the request as a dict to the reply as one."""

    def __init__(self, cdi_folders):
        self._cdi_folders = cdi_folders
        self.lock = threading.Lock()
        self.sandboxes, self.containers = _ById(), _ById()
        self.history = []  # of (container, config), which outlasts RemoveContainer

    def Version(self, _):
        return {
            "version": "0.1.0",
            "runtime_name": "stand-in",
            "runtime_version": "1.0.0",
            "runtime_api_version": "v1",
        }

    def Status(self, _):
        conditions = [{"type": name, "status": True} for name in ("RuntimeReady", "NetworkReady")]
        return {"status": {"conditions": conditions}}

    def RunPodSandbox(self, request):
        return {"pod_sandbox_id": _new(self.sandboxes, request["config"], state=_READY)["id"]}

    def StopPodSandbox(self, request):
        key = request["pod_sandbox_id"]
        self.sandboxes.get(key, {})["state"] = _NOT_READY
        for container in _selected(self.containers, {"filter": {"pod_sandbox_id": key}}):
            _end(container, 137, "Error")

    def RemovePodSandbox(self, request):
        self.StopPodSandbox(request)
        self.sandboxes.pop(request["pod_sandbox_id"], None)

    def ListPodSandbox(self, request):
        return {"items": _selected(self.sandboxes, request, _READY)}

    def PodSandboxStatus(self, request):
        # The kubelet replaces a sandbox that has no address.
        return {"status": self.sandboxes[request["pod_sandbox_id"]] | {"network": {"ip": "198.18.1.1"}}}

    def CreateContainer(self, request):
        config, sandbox = request["config"], self.sandboxes[request["pod_sandbox_id"]]
        asked = {device["name"] for device in config.get("CDI_devices", [])}
        if unknown := asked - cdi_names(self._cdi_folders):
            raise Unresolvable(f"unresolvable CDI devices {', '.join(sorted(unknown))}")
        fields = {"state": _CREATED, "pod_sandbox_id": sandbox["id"], "image_ref": _IMAGE["id"]}
        container = _new(self.containers, config, **fields)
        self.history.append((container, config))
        return {"container_id": container["id"]}

    def StartContainer(self, request):
        self.containers[request["container_id"]].update(state=_RUNNING, started_at=time.time_ns())

    def StopContainer(self, request):
        if container := self.containers.get(request["container_id"]):
            _end(container, 143, "Error")

    def RemoveContainer(self, request):
        self.StopContainer(request)
        self.containers.pop(request["container_id"], None)

    def ListContainers(self, request):
        return {"containers": _selected(self.containers, request, _CREATED)}

    def ContainerStatus(self, request):
        return {"status": self.containers[request["container_id"]]}

    def ImageStatus(self, _):
        return {"image": _IMAGE}

    def ImageFsInfo(self, _):
        usage = {"timestamp": time.time_ns(), "fs_id": {"mountpoint": "/var/lib"}, "used_bytes": {"value": 1}}
        return {"image_filesystems": [usage]}

    def _nothing(self, _):
        pass

    ListImages = ListContainerStats = ListPodSandboxStats = ReopenContainerLog = _nothing


class Controls:
    """What a test can ask."""

    def __init__(self, runtime):
        self._runtime = runtime

    def containers(self):
        return [
            {
                "pod": config["labels"][_POD_NAME],
                "name": config["metadata"]["name"],
                "attempt": config["metadata"].get("attempt", 0),
                "env": {pair["key"]: pair.get("value", "") for pair in config.get("envs", [])},
                "cdi_devices": [device["name"] for device in config.get("CDI_devices", [])],
                "devices": config.get("devices", []),
                "mounts": config.get("mounts", []),
                "annotations": config.get("annotations", {}),
                "running": container["state"] == _RUNNING,
            }
            for container, config in self._runtime.history
        ]

    def exit(self, pod, code):
        running = {"label_selector": {_POD_NAME: pod}, "state": {"state": _RUNNING}}
        for container in _selected(self._runtime.containers, {"filter": running}):
            _end(container, code, "Error" if code else "Completed")

    def reboot(self):
        for container in self._runtime.containers.values():
            _end(container, 255, "Unknown")
        for sandbox in self._runtime.sandboxes.values():
            sandbox["state"] = _NOT_READY


def _handler(runtime, method):
    reply_type = GetMessageClass(method.output_type)

    def handle(request, context):
        request = MessageToDict(request, preserving_proto_field_name=True)
        try:
            with runtime.lock:
                reply = getattr(runtime, method.name)(request) or {}
                return ParseDict(reply, reply_type(), ignore_unknown_fields=True)
        except NotFound as error:
            context.abort(grpc.StatusCode.NOT_FOUND, f"{error} not found")
        except Unresolvable as error:
            context.abort(grpc.StatusCode.UNKNOWN, f"CDI device injection failed: {error}")

    request_type = GetMessageClass(method.input_type)
    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, reply_type.SerializeToString)


def main(kubelet, socket, *cdi_folders):
    runtime, server = Runtime(cdi_folders), grpc.server(ThreadPoolExecutor(4))
    for service in kube_protocols.services(kube_protocols.read(kubelet, kube_protocols.RUNTIME)).values():
        handlers = {m.name: _handler(runtime, m) for m in service.methods if hasattr(runtime, m.name)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    server.add_insecure_port(f"unix:{socket}")
    os.chmod(socket, 0o666)
    server.start()
    for name, *arguments in map(json.loads, sys.stdin):
        with runtime.lock:
            reply = json.dumps(getattr(Controls(runtime), name)(*arguments))
        print(reply, flush=True)
    server.stop(None).wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
