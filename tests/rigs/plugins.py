"""The device plugin as a process of its own, and a client that calls it as the kubelet would."""

import os

from hirsel.kubernetes.endpoint import socket_path
from hirsel.kubernetes.protocol import call, dial, plugin
from rigs.pools import PATIENCE, eventually

SERVICE = "/v1beta1.DevicePlugin/"


class Plugin:
    def __init__(self, home, folder, words, log):
        self._folder, self._log = folder, log
        with log.open("w") as output:
            self.process = home.start(
                "kube-plugin", "--plugin-dir", folder, *words, stdout=output, stderr=output
            )

    def log(self):
        return self._log.read_text()

    def says(self, words):
        def said():
            assert self.process.poll() is None, self.log()
            return words in self.log()

        eventually(said)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def devices(self, resource):
        """Each id's health."""
        eventually(
            lambda: (
                self.process.poll() is not None or os.path.exists(socket_path(str(self._folder), resource))
            )
        )
        assert self.process.poll() is None, self.log()
        with dial(socket_path(str(self._folder), resource)) as channel:
            kinds = plugin.Empty.SerializeToString, plugin.ListAndWatchResponse.FromString
            stream = channel.unary_stream(SERVICE + "ListAndWatch", *kinds)
            first = next(stream(plugin.Empty(), timeout=PATIENCE, wait_for_ready=True))
        return {device.ID: device.health for device in first.devices}

    def allocate(self, resource, ids):
        """The variables and the CDI names."""
        request = plugin.AllocateRequest(container_requests=[{"devices_ids": ids}])
        (answer,) = self._call(resource, "Allocate", request, plugin.AllocateResponse).container_responses
        return {each.key: each.value for each in answer.envs}, [each.name for each in answer.cdi_devices]

    def prefer(self, resource, available, size, required=()):
        one = {"available_deviceIDs": available, "must_include_deviceIDs": required, "allocation_size": size}
        request = plugin.PreferredAllocationRequest(container_requests=[one])
        answer = self._call(resource, "GetPreferredAllocation", request, plugin.PreferredAllocationResponse)
        return list(answer.container_responses[0].deviceIDs)

    def pre_start(self, resource, ids):
        request = plugin.PreStartContainerRequest(devices_ids=ids)
        self._call(resource, "PreStartContainer", request, plugin.PreStartContainerResponse)

    def _call(self, resource, method, request, answer):
        return call(socket_path(str(self._folder), resource), SERVICE + method, request, answer, PATIENCE)
