"""A user who has Hirsel's Slurm commands on the PATH, and none of Slurm's own."""

import contextlib
import os
import shutil
from pathlib import Path

from rigs.pools import PYTHON, Home, end_tagged

_SLURMS = (
    "sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol scrontab sdiag sinfo sprio squeue sreport "
    "srun sshare sstat strigger"
)


def path_without_slurm(folder):
    """A PATH that begins with `folder / "bin"`, where `hirsel slurm install` is yet to write."""
    (system := folder / "system").mkdir(parents=True)
    for program in (each for top in ("/usr/bin", "/bin") for each in Path(top).iterdir()):
        if program.name not in _SLURMS.split():
            with contextlib.suppress(FileExistsError):
                (system / program.name).symlink_to(program)
    path = f"{folder / 'bin'}:{Path(PYTHON).parent}:{system}"
    assert not any(shutil.which(name, path=path) for name in _SLURMS.split())
    return path


@contextlib.contextmanager
def batch_pool(folder, config="", **nodes):
    """The home of a pool on loopback. Each node is its options for `hirsel up` or `join`, as one text."""
    tag, env = os.urandom(8).hex(), {"PATH": path_without_slurm(folder)}
    homes = [Home(folder / name, tag, env=env) for name in nodes]
    try:
        homes[0].hirsel("slurm", "install", folder / "bin")
        homes[0].configure(config)
        for home, (name, options) in zip(homes, nodes.items(), strict=True):
            if home is homes[0]:
                start = ("up", "--listen", "127.0.0.1:0")
            else:
                start = ("join", homes[0].hirsel("invite").stdout.split()[-1])
            home.hirsel(*start, "--name", name, *options.split())
        yield homes[0]
    finally:
        end_tagged(tag)
    assert "Traceback" not in "".join(home.log() for home in homes)
