"""The device plugin, as its own process, with eight 80 GB cards in units of 100 MiB."""

from __future__ import annotations

import random
import subprocess
from collections.abc import Callable
from statistics import median

from bench import compare, interleave, limit, main, milliseconds, size, within
from pools import BIN, fresh_home

from hirsel.kubernetes.endpoint import socket_path
from hirsel.kubernetes.protocol import dial, plugin

SERVICE, EACH_ROUND, UNITS = "/v1beta1.DevicePlugin/", size(50, 5), 400


def allocation() -> None:
    with fresh_home() as folder:
        offer = ("--simulate", "a100-80gb:8", "--offer", "gpu-memory=8", "--memory-unit", "100MiB")
        command = [BIN / "hirsel", "kube-plugin", "--plugin-dir", folder, *offer]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                next(line for line in process.stderr if "waiting for the kubelet" in line)
                measure(socket_path(str(folder), "hirsel/gpu-memory"))
            finally:
                process.terminate()


def measure(path: str) -> None:
    with dial(path) as channel:
        listed = next(channel.unary_stream(SERVICE + "ListAndWatch")(b""))
        ids = [device.ID for device in plugin.ListAndWatchResponse.FromString(listed).devices]
        random.Random(0).shuffle(ids)  # as the kubelet gives them
        one = {"available_deviceIDs": ids, "allocation_size": UNITS}

        def stub(method: str, request: object, answer: type) -> Callable[[], object]:
            call = channel.unary_unary(SERVICE + method, type(request).SerializeToString, answer.FromString)
            return lambda: call(request)

        wish = plugin.PreferredAllocationRequest(container_requests=[one])
        prefer = stub("GetPreferredAllocation", wish, plugin.PreferredAllocationResponse)
        taken = plugin.AllocateRequest(
            container_requests=[{"devices_ids": prefer().container_responses[0].deviceIDs}]
        )
        allocate = stub("Allocate", taken, plugin.AllocateResponse)
        empty = stub("GetDevicePluginOptions", plugin.Empty(), plugin.DevicePluginOptions)

        def typical(call: Callable[[], object]) -> float:
            return median(milliseconds(call) for _ in range(EACH_ROUND))

        ours, theirs = interleave(5, lambda: typical(prefer) + typical(allocate), lambda: typical(empty))
    limit(f"The device plugin's list of {len(ids):,} ids", [len(listed) / 1024], " KiB", 1024)
    compare(
        f"Preferring and allocating {UNITS} of the device plugin's ids",
        ours,
        "An empty gRPC call",
        theirs,
        " ms",
        within(20),
    )


if __name__ == "__main__":
    main(allocation)
