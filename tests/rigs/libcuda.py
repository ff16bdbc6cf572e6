"""This is a stand-in `libcuda.so.1`, whose contexts and allocations show in the stand-in NVML.

    with FakeCuda(tmp_path, nvml, cards) as cuda:    # start processes with `cuda.env` among their variables
        cuda.set(init_result=803)

The library obeys `CUDA_VISIBLE_DEVICES`. A thread copies what its processes hold to the cards of `FakeNvml`.
"""

import shutil
import subprocess
import threading
from pathlib import Path

from hirsel.model.units import MIB
from rigs.needs import need
from rigs.pools import alive

HANG = -1
"""As `init_result`, this makes `cuInit` never return."""
_SOURCE = Path(__file__).with_suffix(".c")
_REAL_HEADER = Path("/usr/local/cuda/include/cuda.h")


class FakeCuda:
    """This is the driver of some cards. With `minimal`, the library has only the oldest, plainest calls."""

    def __init__(self, folder, nvml, cards, *, minimal=False):
        self._folder, self._cards = Path(folder) / "fake-cuda", cards
        (self._folder / "processes").mkdir(parents=True)
        self.library = self._folder / "libcuda.so.1"
        need(shutil.which("gcc"), "needs gcc to build the stand-in CUDA library")
        flags = ["-DMINIMAL"] * minimal + ["-include", _REAL_HEADER] * _REAL_HEADER.exists()
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", *flags, "-o", self.library, _SOURCE], check=True)
        search = f"{self._folder}:{nvml.env['LD_LIBRARY_PATH']}"
        self.env = nvml.env | {"LD_LIBRARY_PATH": search, "FAKE_CUDA": str(self._folder)}

        self.init_result = 0
        """`cuInit` returns this `CUresult`."""
        self.reversed = False
        """Indices count from the last card, whatever `CUDA_DEVICE_ORDER` says."""
        self.context_bytes = {}
        """These are the sizes of contexts by UUID, where they differ from the default."""
        self.shown_as = lambda uuid, pid, size: (pid, size)
        """This gives the pid and size that NVML lists for a process."""
        self.keeps_pages = False
        """The memory of a process that has ended still shows as used."""
        self.used = set()
        """These are the UUIDs of every device that has had a context."""
        self._shown, self._closing = {}, threading.Event()
        self._thread = threading.Thread(target=self._mirror)
        self.set()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()

    def set(self, **changes):
        """Change attributes, and take note of the cards' MIG instances as they are now."""
        for name, value in changes.items():
            getattr(self, name)
            setattr(self, name, value)
        lines = [f"{self.init_result} {int(self.reversed)}"]
        for card in self._cards:
            for uuid in self._devices_of(card):
                context = self.context_bytes.get(uuid, 300 * MIB)
                lines.append(f"{uuid} {card.uuid} {card.total_bytes - card.reserved_bytes} {context}")
        (self._folder / "devices").write_text("\n".join(lines) + "\n")

    def holders(self):
        """Return the UUID and the bytes that each living process holds, by pid."""
        held = {int(path.name): path.read_text().split() for path in self._folder.glob("processes/*")}
        self.used |= {uuid for uuid, _ in held.values()}
        return {pid: (uuid, int(size)) for pid, (uuid, size) in held.items() if alive(pid)}

    @staticmethod
    def _devices_of(card):
        if not card.mig_mode:
            return [card.uuid]
        return [each.uuid for each in (*card.instances, *card.layout()) if each]

    def _mirror(self):
        while not self._closing.wait(0.03):
            now = {}
            for pid, (uuid, size) in self.holders().items():
                now.setdefault(uuid, {}).update([self.shown_as(uuid, pid, size)])
            for uuid in now.keys() | self._shown.keys():
                if now.get(uuid) != self._shown.get(uuid):
                    self._show(uuid, now.get(uuid, {}))
            self._shown = now

    def _show(self, uuid, processes):
        """Replace this library's processes on a device, and keep any that the test put there itself."""
        for card in self._cards:
            for device in filter(None, (card, *card.instances)):
                if device.uuid == uuid:
                    earlier = self._shown.get(uuid, {})
                    others = {pid: size for pid, size in device.compute.items() if pid not in earlier}
                    kept = sum(
                        size for pid, size in earlier.items() if self.keeps_pages and pid not in processes
                    )
                    device.set(compute=others | processes, extra_used_bytes=device.extra_used_bytes + kept)
            if any(cut.uuid == uuid for cut in card.layout()):
                card.use(uuid, processes)
