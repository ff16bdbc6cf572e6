"""Real pools, driven through the real command.

    done = home.hirsel("run", "echo", "hi")        # fails the test unless it exits with 0
    job = home.submit("--gpu", "1", *gate.command)  # runs until gate.open()
    home.until(job, "running")

Every process that a test starts, however indirectly, inherits a tag, by which it is found afterwards.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

HIRSEL = str(Path(sys.executable).with_name("hirsel"))
PYTHON = sys.executable
TAG = "TEST_RIG_TAG"
PATIENCE = 60

# Under nohup or a shell's `&` these are ignored, which children would inherit. A handler is not inherited.
for _number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


def eventually(check, timeout=PATIENCE):
    """The first true value of `check()`."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := check()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(pause := min(pause * 1.5, 0.2))
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid, number=signal.SIGKILL):
    os.kill(pid, number)
    eventually(lambda: not alive(pid))


def text_of(path):
    """A file's text, once its last line is whole."""
    return eventually(lambda: path.exists() and (text := path.read_text()).endswith("\n") and text).strip()


def tagged(tag):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TAG) == tag and alive(process.pid):
                found.append(process)
    return found


def end_tagged(tag):
    def none_left():
        for process in (left := tagged(tag)):
            with contextlib.suppress(psutil.Error):
                process.kill()
        return not left

    eventually(none_left)


class Gate:
    """A job's command that waits until the test lets it go."""

    def __init__(self, path):
        self.path = path
        self.shell = f"until [ -e '{path}' ]; do sleep 0.05; done"
        self.command = ("sh", "-c", self.shell)

    def open(self):
        self.path.touch()


class Home:
    """One user's view of a pool. `prefix` goes before every command, to run it on a test host."""

    def __init__(self, folder, tag, path=None, prefix=(), env=None, program=HIRSEL):
        self.folder, self.tag, self.prefix, self.program = folder, tag, tuple(prefix), program
        self.path = path or folder / "home"
        folder.mkdir(parents=True, exist_ok=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HIRSEL_", "CUDA_", "SLURM_"))}
        self.env = (
            inherited
            | {
                TAG: tag,
                "HIRSEL_CHECK_API": "1",
                "HIRSEL_HOME": str(self.path),
                "XDG_CONFIG_HOME": str(folder / "config"),
                "XDG_STATE_HOME": str(folder / "state"),
                "PATH": f"{Path(PYTHON).parent}:{os.environ['PATH']}",
                "CUDA_VISIBLE_DEVICES": "",  # so that a machine's real cards are left alone
            }
            | (env or {})
        )

    def configure(self, text):
        path = self.folder / "config/hirsel/config.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def _arguments(self, words, env, options):
        if "--simulate" in words:
            self.env.pop("CUDA_VISIBLE_DEVICES", None)
        env = {name: value for name, value in (self.env | (env or {})).items() if value is not None}
        words = [word if isinstance(word, bytes) else str(word) for word in words]
        defaults = {"cwd": self.folder, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return defaults | options | {"args": [*self.prefix, *words], "env": env}

    def execute(self, *words, status=0, env=None, timeout=2 * PATIENCE, **options):
        """Run any program as this user. `status=None` accepts any; a `None` in `env` unsets."""
        done = subprocess.run(**self._arguments(words, env, options), timeout=timeout)
        assert status in (None, done.returncode), f"{words} exited with {done.returncode}:\n{done.stderr}"
        return done

    def hirsel(self, *words, **options):
        return self.execute(self.program, *words, **options)

    def start(self, *words, env=None, **options):
        """`hirsel` in the background."""
        arguments = self._arguments((self.program, *words), env, options)
        return subprocess.Popen(**arguments, start_new_session=True)

    def refused(self, *words, status=2, **options):
        """The message of a command that must fail."""
        done = self.hirsel(*words, status=status, **options)
        assert done.stderr.startswith("hirsel: ") and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def json(self, *words):
        return json.loads(self.hirsel(*words, "--json").stdout)

    def submit(self, *words, **options):
        return self.hirsel("submit", *words, **options).stdout.strip()

    def show(self, job):
        return self.json("show", job)

    def until(self, job, *states, attempt=None):
        def reached():
            view = self.show(job)
            over = view["state"] not in ("queued", "running") and "queued" not in states
            assert view["state"] in states or not over, f"job {job} {view['state']}: {view['reason']}"
            return view["state"] in states and attempt in (None, view["attempt"]) and view

        return eventually(reached)

    def ended(self, job):
        self.hirsel("wait", job, status=None)
        return self.show(job)

    def logs(self, *words):
        return self.hirsel("logs", *words).stdout

    def status(self):
        return self.json("status")

    def offerings(self, *fields):
        return [{field: each[field] for field in fields} for each in self.status()["offerings"]]

    def count(self, offering):
        """Its used and max."""
        return next(
            (each["used"], each["max"]) for each in self.json("offerings") if each["name"] == offering
        )

    def node(self, name=None):
        return next(node for node in self.status()["nodes"] if name in (None, node["name"]))

    def controller_pid(self):
        return self.status()["controller"]["pid"]

    def processes(self, module=""):
        """This home's own long-lived processes: `daemon` or `node.keeper`."""
        found = []
        for process in tagged(self.tag):
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if str(self.path) in words and any(word.startswith(f"hirsel.{module}") for word in words):
                    found.append(process)
        return found

    def delete(self):
        """Delete the home at one stroke, since a pool that runs may add a file to a half-emptied folder."""
        shutil.rmtree(self.path.rename(self.path.with_name(f"deleted-{self.path.name}")))

    def log(self):
        return "".join(path.read_text(errors="replace") for path in self.path.glob("hosts/*/hirsel.log"))
