"""The device plugin, as its own process, with eight 80 GB cards in units of 100 MiB."""

from __future__ import annotations

import random
import statistics
import subprocess
import time
from collections.abc import Callable

from bench import BIN, chosen, fresh_home, row

from hirsel.kubernetes.endpoint import socket_path
from hirsel.kubernetes.protocol import dial, plugin

SERVICE, ROUNDS, UNITS = "/v1beta1.DevicePlugin/", 300, 400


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
        calls = {
            "empty": stub("GetDevicePluginOptions", plugin.Empty(), plugin.DevicePluginOptions),
            "prefer": prefer,
            "allocate": stub("Allocate", taken, plugin.AllocateResponse),
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                began = time.perf_counter()
                call()
                times[name].append((time.perf_counter() - began) * 1000)
    empty, preferring, allocating = map(statistics.median, times.values())
    row(
        f"The list of {len(ids):,} ids",
        f"{len(listed) / 1024:.0f} KiB",
        "",
        "Under 1 MiB",
        len(listed) < 2**20,
    )
    both = preferring + allocating
    ours = f"{preferring:.2f} + {allocating:.2f} ms ({both / empty:.1f}x)"
    row(
        f"Preferring and allocating {UNITS} of them",
        ours,
        f"An empty call: {empty:.2f} ms",
        "Under 20x",
        both < 20 * empty,
    )


if __name__ == "__main__":
    for benchmark in chosen(allocation):
        benchmark()
