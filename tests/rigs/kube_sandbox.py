"""Where Kubernetes' programs run: as uid 65534, in namespaces of their own, with no route out.

A kubelet must never run as real root, because it writes machine-wide sysctls. The first process in the
namespaces is a shell that obeys a pipe. When that closes, even by pytest's death, the kernel kills the rest.
"""

import ctypes
import os
import shlex
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rigs.needs import need, need_root

NOBODY = 65534
ADDRESS = "198.18.0.1"  # a node's may not be a loopback address; set aside for tests by RFC 2544
_ENTER = (
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("unshare", "--user", "--map-root-user", "--mount", "--net", "--pid", "--uts", "--ipc"),
    *("--fork", "--kill-child", "--mount-proc"),
)
_OBEY = 'while read -r line; do eval "$line" </dev/null >&2; echo $?; done'
_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
_CLONE_NEWNET = 0x40000000


def need_sandbox(programs):
    need_root(f"to become uid {NOBODY}")
    tools = ("setpriv", "unshare", "mount", "ip")
    missing = [tool for tool in tools if not shutil.which(tool, path=_ENV["PATH"])]
    need(not missing, f"needs {', '.join(missing)} (iproute2 and util-linux)")
    trial = subprocess.run([*_ENTER, "ls", *programs], env=_ENV, cwd="/", capture_output=True, text=True)
    need(
        trial.returncode == 0,
        f"needs uid {NOBODY} to make user namespaces and reach the programs: {trial.stderr.strip()}",
    )


class Sandbox:
    def __init__(self, logs):
        self._logs = logs
        with (logs / "sandbox.log").open("w") as log:
            self._holder = subprocess.Popen(
                [*_ENTER, "sh", "-c", _OBEY],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=_ENV,
                cwd="/",
                start_new_session=True,
            )
        try:
            self.run("ip", "link", "set", "lo", "up")
            self.run("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
            for folder in ("/var/lib", "/var/log", "/run"):
                self.run("mount", "--no-mtab", "-t", "tmpfs", "private", folder)
            (self._shell,) = psutil.Process(self._holder.pid).children()
            assert set(self._shell.uids()) == {NOBODY}
        except BaseException:
            self.close()
            raise

    def _obey(self, line):
        print(line, file=self._holder.stdin, flush=True)
        assert self._holder.stdout.readline() == "0\n", f"{line}\n{(self._logs / 'sandbox.log').read_text()}"

    def run(self, *words):
        self._obey(shlex.join(map(str, words)))

    def share(self, folder, inside):
        """Show a folder, which is given to uid 65534, at another path inside."""
        os.chown(folder, NOBODY, NOBODY)
        self.run("mkdir", "-p", inside)
        self.run("mount", "--no-mtab", "--bind", folder, inside)

    def start(self, program, *words):
        """Start a program, whose output is added to NAME.log, and return its pid as seen from outside."""
        (log := self._logs / f"{Path(program).name}.log").touch()
        os.chown(log, NOBODY, NOBODY)
        before = set(self._shell.children())
        self._obey(f"{shlex.join(map(str, (program, *words)))} >>{shlex.quote(str(log))} 2>&1 &")
        started = set(self._shell.children()) - before
        assert started, log.read_text()
        pid = started.pop().pid
        self._obey(f"inside_{pid}=$!")
        return pid

    def kill(self, pid):
        """Returns once it is reaped: a process looks dead while its last threads still hold its sockets."""
        self._obey(f"kill -9 $inside_{pid}; wait $inside_{pid} || true")

    def socket(self):
        """A TCP socket on the network inside."""

        def make():
            with open(f"/proc/{self._shell.pid}/ns/net") as network:
                if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns")
            return socket.socket()

        with ThreadPoolExecutor(1) as thread:  # only this thread moves, and it ends here
            return thread.submit(make).result()

    def close(self):
        """Returns once all that ran inside has ended."""
        self._holder.communicate()
