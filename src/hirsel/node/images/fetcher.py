"""This process makes one job's image ready on a node, with the rights of the job's user.

It is no part of any rank. Podman's pause process, which must outlive every container, therefore starts here.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

import msgspec

from hirsel.model.errors import HirselError
from hirsel.model.images import Reference, parse_reference
from hirsel.model.text import printable
from hirsel.model.units import format_size
from hirsel.node.images import protocol
from hirsel.node.images.cache import Cache
from hirsel.node.images.registry import Registry
from hirsel.node.images.sif import squashfs_offset

_POLL_INTERVAL = 0.5
_PERCENT_STEP = 5
_STOP_TIMEOUT = 5.0


class Cancelled(Exception):
    """No task waits for the image any more, or the keeper has died."""


class Fetcher:
    """The fetcher carries out one request."""

    def __init__(self, request: protocol.Request) -> None:
        self._request, self._cache = request, Cache(request.cache, _pause)
        self._podman = request.runtime == "podman"
        self._env, self._said = dict(os.environ), ""

    def fetch(self) -> str:
        """Return the name or path by which the runtime can start the image."""
        image = self._request.image
        if self._podman and os.geteuid() != 0:
            # Podman would otherwise look for its state under the TMPDIR of a pull.
            folder = self._run("unshare", "printenv", "XDG_RUNTIME_DIR", failing="Podman does not work")
            self._env["XDG_RUNTIME_DIR"] = folder
        if image.startswith("/"):
            return image if os.path.isdir(image) else self._unpack(image)
        reference = parse_reference(image)
        if reference.is_local:
            return self._find_built(reference)
        registry = Registry(reference)
        digest = reference.digest or self._request.digest or _pinned(registry.digest())
        return (self._pull_to_store if self._podman else self._pull_to_cache)(reference, registry, digest)

    def _find_built(self, reference: Reference) -> str:
        missing = f"Podman has no image {reference} here"
        if not self._podman:
            raise HirselError(f"{reference} names an image in Podman's own store, and there is no Podman")
        if (digest := self._request.digest) is None:
            found = self._run("image", "inspect", "--format={{.Id}}", str(reference), failing=missing)
            digest = _pinned(f"sha256:{found}")
        self._run("image", "exists", digest[7:], failing=f"{missing} with the job's id, {digest[7:19]}")
        return digest[7:]

    def _pull_to_store(self, reference: Reference, registry: Registry, digest: str) -> str:
        source = f"{reference.name}@{digest}"

        def is_stored() -> bool:
            return self._call([self._request.program, "image", "exists", source])[0] == 0

        if not is_stored():
            self._say(f"is pulling {reference}")
            with self._cache.making(digest[7:]) as partial:
                if not is_stored():
                    words = ["pull", "--quiet", *["--tls-verify=false"] * registry.insecure]
                    if registry.login:
                        with open(f"{partial}/auth.json", "w") as file:
                            json.dump({"auths": {reference.registry: {"auth": registry.login.encoded}}}, file)
                        words.append(f"--authfile={file.name}")
                    self._env["TMPDIR"] = partial
                    self._pull(reference, registry, digest, [*words, source], partial)
        return source

    def _pull_to_cache(self, reference: Reference, registry: Registry, digest: str) -> str:
        """Make a SIF file, or a folder where Apptainer would have to unpack that for each rank."""
        mountable = os.access("/dev/fuse", os.R_OK | os.W_OK)
        name = digest[7:] + (".sif" if mountable else ".folder")
        if not self._cache.has(name):
            self._say(f"is pulling {reference}")
            with self._cache.making(name) as partial:
                if not self._cache.has(name):
                    self._cache.prune(self._request.in_use)
                    self._env |= {"APPTAINER_CACHEDIR": f"{partial}/cache", "APPTAINER_TMPDIR": partial}
                    if login := registry.login:
                        self._env["APPTAINER_DOCKER_USERNAME"] = login.user
                        self._env["APPTAINER_DOCKER_PASSWORD"] = login.password
                    words = ["build", *([] if mountable else ["--sandbox", "--fix-perms"])]
                    words += ["--no-https"] * registry.insecure
                    words += [f"{partial}/image", f"docker://{reference.name}@{digest}"]
                    self._pull(reference, registry, digest, words, f"{partial}/cache")
                    _flush(f"{partial}/image")
                    os.rename(f"{partial}/image", self._cache.path(name))
        return self._cache.path(name)

    def _pull(
        self, reference: Reference, registry: Registry, digest: str, words: Sequence[str], downloads: str
    ) -> None:
        """Run the runtime's pull, and tell its progress by the size of the folder that it downloads to."""
        size = refusal = None
        try:
            size = registry.size(digest)
        except HirselError as error:  # the runtime may know a mirror
            refusal = error

        def tell_progress() -> None:
            if size:
                percent = min(100, _bytes_in(downloads) * 100 // size) // _PERCENT_STEP * _PERCENT_STEP
                done = f"{percent}% of {format_size(size)}"
                self._say(f"is pulling {reference}: {done}" + ", now unpacking" * (percent == 100))

        tell_progress()
        status, _, errors = self._call([self._request.program, *words], tell_progress)
        if status:
            raise refusal or HirselError(f"cannot pull {reference}: {_cause(errors)}")

    def _unpack(self, path: str) -> str:
        """Unpack a SIF file, since Podman runs only folders and its own images."""
        found, offset = os.stat(path), squashfs_offset(path)
        identity = os.fsencode(f"{path} {found.st_ino} {found.st_size} {found.st_mtime_ns}")
        if not self._cache.has(name := hashlib.sha256(identity).hexdigest() + ".folder"):
            if not (program := shutil.which("unsquashfs")):
                raise HirselError("without Apptainer, a SIF file needs unsquashfs, from squashfs-tools")
            self._say(f"is unpacking {path}")
            with self._cache.making(name) as partial:
                if not self._cache.has(name):
                    self._cache.prune(self._request.in_use)
                    words = ["-no-progress", "-no-xattrs", "-no-exit-code", "-offset", str(offset)]
                    status, _, errors = self._call([program, *words, "-dest", f"{partial}/image", path])
                    if status:
                        raise HirselError(f"cannot unpack {path}: {_cause(errors)}")
                    _flush(f"{partial}/image")
                    os.rename(f"{partial}/image", self._cache.path(name))
        return self._cache.path(name)

    def _say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            _send(protocol.Working(text))

    def _run(self, *words: str, failing: str) -> str:
        status, output, errors = self._call([self._request.program, *words])
        if status:
            raise HirselError(f"{failing}: {_cause(errors)}" if errors.strip() else failing)
        return output.strip()

    def _call(self, argv: list[str], meanwhile: Callable[[], None] = lambda: None) -> tuple[int, str, str]:
        """Return a program's status, output and errors. A pause process could hold a pipe open for good."""
        with (
            open(os.memfd_create("output"), "w+b") as output,
            open(os.memfd_create("errors"), "w+b") as errors,
        ):
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=self._env, process_group=0
            )
            try:
                while _still_runs(process, _POLL_INTERVAL):
                    _pause(0)
                    meanwhile()
            except BaseException:
                for number in (signal.SIGTERM, signal.SIGKILL):
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
                    _still_runs(process, _STOP_TIMEOUT)
                raise
            for file in (output, errors):
                file.seek(0)
            return process.returncode, os.fsdecode(output.read()), os.fsdecode(errors.read())


def _still_runs(process: subprocess.Popen[bytes], timeout: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is None


def _pause(seconds: float = _POLL_INTERVAL) -> None:
    if select.select([0], [], [], seconds)[0]:
        raise Cancelled


def _pinned(digest: str) -> str:
    """Report the digest that was found here, and return the one that the whole job is to use."""
    _send(protocol.Found(digest))
    if not (line := sys.stdin.readline()):
        raise Cancelled
    return line.strip()


def _send(answer: protocol.Answer) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, msgspec.json.encode(answer) + b"\n")


def _flush(path: str) -> None:
    """Put a file, or all of a folder, on the disk before it gets the name that says it is whole."""
    subprocess.run(["sync", *["--file-system"] * os.path.isdir(path), path], stdin=subprocess.DEVNULL)


def _bytes_in(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _cause(errors: str) -> str:
    """Return the last line of a runtime's errors, or plain words for a full disk."""
    if full := re.search(r"no space left on device|disk quota exceeded", errors, re.IGNORECASE):
        return f"the disk is full ({full[0].lower()})"
    last = next(reversed(errors.strip().splitlines()), "it gave no reason")
    return re.sub(r"^(FATAL|Error):\s*", "", last)[-400:]


def main() -> None:
    os.chdir("/")
    os.umask(0o022)
    request = msgspec.json.decode(sys.stdin.readline(), type=protocol.Request)
    try:
        _send(protocol.Fetched(Fetcher(request).fetch()))
    except HirselError as error:
        _send(protocol.Failed(printable(str(error))))
    except OSError as error:
        problem = (
            f"cannot prepare the image {request.image}: {error.filename or request.cache}: {error.strerror}"
        )
        _send(protocol.Failed(printable(problem)))
    except Cancelled:
        pass


if __name__ == "__main__":
    main()
