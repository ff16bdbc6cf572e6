"""A user without root, in a folder outside the checkout, and what they can install from."""

import contextlib
import http.client
import importlib.metadata
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rigs.needs import need
from rigs.pools import PYTHON, Home, end_tagged, eventually

ROOT = Path(__file__).parents[2]
_NOBODY = pwd.getpwnam("nobody")
_WITHOUT_ROOT = ("setpriv", f"--reuid={_NOBODY.pw_uid}", f"--regid={_NOBODY.pw_gid}", "--clear-groups")
_SAVING = """
import os, numpy, hirsel
from hirsel.checkpoint import Checkpointer

with Checkpointer({"weights": numpy.zeros(3)}) as checkpoints:
    list(checkpoints.steps(2))
print(os.getuid(), os.environ["HIRSEL_GPU_MEMORY"], hirsel.__file__)
"""


class User(Home):
    """They see nothing of the tests' own environment. What they install goes in `venv`, or in `bin`."""

    def __init__(self, folder, tag):
        self.venv = folder / "venv"
        env = {
            "HOME": str(folder),
            "PATH": f"{folder}/bin:/usr/bin:/bin",
            "TMPDIR": str(folder),
            "PYTHONPATH": None,
            "VIRTUAL_ENV": None,
        }
        super().__init__(folder, tag, prefix=_WITHOUT_ROOT if os.geteuid() == 0 else (), env=env)
        self.python = self._find_python()

    def _find_python(self):
        """This one may lie in a folder that is root's alone."""
        for python in (os.path.realpath(PYTHON), "/usr/bin/python3"):
            check = f"import sys; assert sys.version_info[:2] == {sys.version_info[:2]}"
            if self.execute("sh", "-c", '"$@"', "sh", python, "-c", check, status=None).returncode == 0:
                return python
        return need(False, "needs a Python of this version that a user without root can run")

    def own(self, path):
        if self.prefix:
            subprocess.run(["chown", "-R", f"{_NOBODY.pw_uid}:{_NOBODY.pw_gid}", path], check=True)
        return path

    def make_venv(self, *options):
        self.execute(self.python, "-m", "venv", *options, self.venv)
        self.env["PATH"] = f"{self.venv}/bin:{self.env['PATH']}"

    def pip(self, *words):
        return self.execute(self.venv / "bin/python", "-m", "pip", *words, timeout=900)

    def hirsel(self, *words, **options):
        return self.execute("hirsel", *words, **options)

    def borrow(self, *requirements):
        """Copy these from the tests' environment, with all that they require and nothing else."""
        (packages,) = self.venv.glob("lib/python*/site-packages")
        waiting, seen = list(map(Requirement, requirements)), set()
        while waiting:
            wanted = waiting.pop()
            if wanted.name in seen or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
                continue
            seen.add(wanted.name)
            found = importlib.metadata.distribution(wanted.name)
            waiting += map(Requirement, found.requires or ())
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                subprocess.run(["cp", "-rp", found.locate_file(top), packages], check=True)

    def run_the_main_job(self, python="python"):
        self.hirsel("up", "--simulate", "a100-80gb:2", "--listen", "127.0.0.1:0")
        uid, memory, source = self.hirsel("run", "--gpu", "10GB", python, "-c", _SAVING).stdout.split()
        assert uid != "0" and int(memory) == 10 * 2**30 and source.startswith(f"{self.folder}/")
        assert self.show("1")["checkpoint_step"] == 2
        assert "simulated" in self.hirsel("status").stdout
        self._look_at_the_dashboard()

    def _look_at_the_dashboard(self):
        port, token = self.json("dashboard")["port"], self.json("token", "create", "--read-only")["token"]
        for path, part in {"/": b"app.js", "/app.js": b"import ", "/metrics": b"hirsel_"}.items():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
                assert part in connection.getresponse().read(), path

    def words_for(self, extra):
        """A command that needs it."""
        if extra == "mpi":
            return "run", "--mpi", "-n", "2", "--cpus", "0.5", "printenv", "PMIX_RANK"
        if extra == "kubernetes":
            self.execute("mkdir", "-p", "plugins")
            return "kube-plugin", "--offer", "gpu=1", "--plugin-dir", self.folder / "plugins"
        (self.folder / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu\na,8000,1024,2\n")
        (self.folder / "jobs.csv").write_text("name,cpu_milli,memory_mib,num_gpu,gpu_milli\nj,1000,1,1,500\n")
        return "simulate", "--nodes", "nodes.csv", "--jobs", "jobs.csv", "--plot", "fill.png"

    def use(self, extra):
        if extra == "demo":
            script = shutil.copy(ROOT / "examples/digits/train.py", self.folder)
            assert "accuracy" in self.hirsel("run", "--gpu", "0.5", "python", script, "--epochs", 1).stdout
        elif extra == "torch":
            code = "import accelerate, lightning, torch; print(torch.ones(3).sum().item())"
            assert self.hirsel("run", "--gpu", "0.5", "python", "-c", code).stdout == "3.0\n"
        elif extra == "kubernetes":
            words = ("hirsel", *self.words_for(extra))
            with subprocess.Popen(**self._arguments(words, None, {})) as plugin:
                eventually(lambda: plugin.poll() is not None or list(self.folder.glob("plugins/*.sock")))
                assert plugin.poll() is None, plugin.stderr.read()
                plugin.send_signal(signal.SIGTERM)
        else:
            said = self.hirsel(*self.words_for(extra)).stdout
            assert "[1] 1" in said if extra == "mpi" else (self.folder / "fill.png").stat().st_size


@pytest.fixture
def user(tag):
    with tempfile.TemporaryDirectory(prefix="user-", dir="/tmp") as folder:  # pytest's own are root's alone
        if os.geteuid() == 0:
            os.chown(folder, _NOBODY.pw_uid, _NOBODY.pw_gid)
        user = User(Path(folder), tag)
        yield user
        end_tagged(tag)
        assert "Traceback" not in user.log(), user.log()


@pytest.fixture
def wheel(built_wheel, user):
    return shutil.copy(built_wheel, user.folder)


@pytest.fixture
def git_url(user):
    """Of the last commit."""
    subprocess.run(["git", "clone", "--quiet", "--no-local", ROOT, user.folder / "clone"], check=True)
    # Older releases of pip refuse a URL with no host, once an extra is asked for.
    return f"git+file://localhost{user.own(user.folder / 'clone')}"


@pytest.fixture
def installed(user, wheel):
    """The user, with the wheel and just what it requires. It takes no network."""
    user.make_venv("--without-pip")
    user.borrow("pip", *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    user.pip("install", "--no-index", wheel)
    return user


@pytest.fixture
def online():
    if not os.environ.get("HIRSEL_TEST_INSTALLS"):
        pytest.skip("takes minutes and a package index: set HIRSEL_TEST_INSTALLS=1")
