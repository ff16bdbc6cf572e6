"""Serves the model's tree through FUSE at the given folder, until its standard input closes.

Each pickle on standard input is a call, (name, args, options), and is answered with (result, error).
"""

import errno
import itertools
import os
import pickle
import signal
import stat
import sys
import threading
from pathlib import Path

import mfusepy

from rigs.sysfs_model import Devices, File, InUse, Link, refusal

_PAGE = 4096


class Kernel:
    """The devices, with the faults that a test has asked for. A caller holds `turn`."""

    def __init__(self):
        self.turn = threading.Condition()
        self.denied = False
        self._devices = Devices()
        self._tree = None
        self._failure, self._writes_to_spare = None, 0
        self._stall_next = None
        self._stalled = set()

    def devices(self, name, *args, **options):
        self._tree = None
        if name == "set_busy":
            self._stalled.clear()  # a removal that waits tries again
        return getattr(self._devices, name)(*args, **options)

    def fail_writes(self, number, after):
        self._failure, self._writes_to_spare = number, after

    def deny_writes(self, denied):
        self.denied = denied

    def stall_writes(self, when):
        self._stall_next = when

    def stalled(self):
        return bool(self._stalled)

    def resume(self):
        self._stall_next = None
        self._stalled.clear()
        self.turn.notify_all()

    def node(self, path):
        node = self._tree = self._tree or self._devices.tree()
        for name in filter(None, path.split("/")):
            if not isinstance(node, dict) or name not in node:
                raise refusal(errno.ENOENT)
            node = node[name]
        return node

    def write(self, file, text, writer):
        when, self._stall_next = self._stall_next, None
        if when == "before":
            self._stall(writer)
        if self._failure and self._writes_to_spare <= 0:
            raise refusal(self._failure)
        self._store(file, text, writer)
        self._tree = None
        self._writes_to_spare -= 1
        if when == "after":
            self._stall(writer)

    def _store(self, file, text, writer):
        while True:
            try:
                return file.store(text)
            except InUse:
                self._stall(writer)

    def _stall(self, writer):
        """A killed process cannot exit until FUSE has its answer, so the write is then given up."""
        self._stalled.add(writer)
        while writer in self._stalled:
            if _dying(writer):
                self._stalled.remove(writer)
                raise refusal(errno.EINTR)
            self.turn.wait(0.02)


def _dying(thread):
    try:
        lines = Path(f"/proc/{thread}/status").read_text().splitlines()
    except OSError:
        return True
    pending = (int(line.split()[1], 16) for line in lines if line.startswith(("SigPnd:", "ShdPnd:")))
    return any(mask >> (signal.SIGKILL - 1) & 1 for mask in pending)


class Files(mfusepy.Operations):
    use_ns = True

    def __init__(self, kernel):
        self._kernel = kernel
        self._open = {}
        self._handles = itertools.count(1)

    def _node(self, path):
        with self._kernel.turn:
            return self._kernel.node(path)

    def _permit(self, node, reading, writing):
        """As in sysfs, not even root may read what has no text or write what has no store."""
        is_file = isinstance(node, File)
        if reading and is_file and node.text is None:
            raise refusal(errno.EACCES)
        if writing and (self._kernel.denied or not (is_file and node.store)):
            raise refusal(errno.EACCES)

    def getattr(self, path, fh=None):
        node = self._open.get(fh) or self._node(path)
        if isinstance(node, dict):
            return {"st_mode": stat.S_IFDIR | 0o755, "st_nlink": 2}
        if isinstance(node, Link):
            return {"st_mode": stat.S_IFLNK | 0o777, "st_nlink": 1}
        mode = (0 if node.text is None else 0o444) | (0o200 if node.store else 0)
        return {"st_mode": stat.S_IFREG | mode, "st_nlink": 1, "st_size": _PAGE}

    def readdir(self, path, fh):
        return [".", "..", *self._node(path)]

    def readlink(self, path):
        return self._node(path).target

    def access(self, path, amode):
        self._permit(self._node(path), amode & os.R_OK, amode & os.W_OK)

    def open(self, path, flags):
        node, mode = self._node(path), flags & os.O_ACCMODE
        self._permit(node, mode != os.O_WRONLY, mode != os.O_RDONLY)
        self._open[handle := next(self._handles)] = node
        return handle

    def create(self, path, mode, fi=None):
        raise refusal(errno.EACCES)

    def truncate(self, path, length, fh=None):
        self._permit(self._node(path), reading=False, writing=True)

    def read(self, path, size, offset, fh):
        """One reading is whole, however many calls it takes: only one from the start is fresh."""
        if not offset:
            try:
                self._open[fh] = self._node(path)
            except FileNotFoundError:
                raise refusal(errno.ENODEV) from None
        return self._open[fh].text.encode()[offset : offset + size]

    def write(self, path, data, offset, fh):
        _, _, writer = mfusepy.fuse_get_context()
        with self._kernel.turn:
            self._kernel.write(self._open[fh], data.decode("latin-1"), writer)
        return len(data)

    def release(self, path, fh):
        del self._open[fh]


def _obey(kernel):
    try:
        while True:
            name, args, options = pickle.load(sys.stdin.buffer)
            try:
                with kernel.turn:
                    answer = getattr(kernel, name)(*args, **options), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    finally:
        os._exit(0)


def main(folder):
    kernel = Kernel()
    threading.Thread(target=_obey, args=[kernel], daemon=True).start()
    uncached = {"direct_io": True, "entry_timeout": 0, "attr_timeout": 0, "negative_timeout": 0}
    mfusepy.FUSE(Files(kernel), folder, foreground=True, allow_other=os.geteuid() == 0, **uncached)


if __name__ == "__main__":
    main(sys.argv[1])
