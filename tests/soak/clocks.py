"""A time of day for the daemons of each test host, which can be shifted. The machine's own is not touched."""

import struct
import subprocess
from pathlib import Path


class Clocks:
    def __init__(self, folder, hosts):
        self._folder, self._offsets = folder, dict.fromkeys(hosts, 0)
        folder.mkdir()
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-o", folder / "clocks.so", source], check=True
        )
        for host in hosts:
            (folder / host).write_bytes(struct.pack("q", 0))

    def env(self, host):
        return {"LD_PRELOAD": str(self._folder / "clocks.so"), "SOAK_CLOCK": str(self._folder / host)}

    def offset(self, host):
        return self._offsets[host]

    def shift(self, host, seconds):
        self._offsets[host] = seconds
        with (self._folder / host).open("r+b") as file:  # in place, since processes have it mapped
            file.write(struct.pack("q", seconds))
