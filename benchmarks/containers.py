"""What Hirsel adds to the start of a container whose image the node has.

It needs root and what `.ci/run` installs, since it runs on a test host with a registry of its own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from bench import CannotRun, compare, interleave, main, size, within
from pools import client, fresh_home, hirsel

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rigs.containers import ADDRESS, APPTAINER, Registry, equip, path_with
from rigs.hosts import Network

IMAGE, STARTS = f"{ADDRESS}/tools:1", size(5, 1)
ON_THE_HOST = "HIRSEL_BENCH_RUNTIME"


def _alone(runtime: str, folder: Path) -> list[str]:
    """The least that starts the same image in the same folder, with signals passed on."""
    if runtime == "apptainer":
        (image,) = folder.glob("home/hosts/*/images/*.sif")
        return ["apptainer", "exec", "--userns", "--bind", str(folder), str(image)]
    limits = "--ulimit=nofile=1024", "--ulimit=nproc=1024"
    options = "--rm", "--init", "--cgroups=disabled", "--network=host", "--user=0", "--entrypoint=", *limits
    (image,) = set(subprocess.check_output(["podman", "images", "--quiet"], text=True).split())
    return ["podman", "run", *options, f"--volume={folder}:{folder}", image]


def _measure(runtime: str) -> list[list[float]]:
    """Each side is timed until its program has touched a file. A round is the median of a few starts."""
    with fresh_home() as folder:
        hirsel("up")
        command = ["touch", str(mark := folder / "mark")]
        with client(folder) as pool:

            def ours() -> float:
                job = pool.submit(command, cwd=folder, image=IMAGE).wait()
                assert job.state == "succeeded", job.reason
                return (mark.stat().st_mtime - job.started_at) * 1000

            def theirs() -> float:
                began = time.time()
                subprocess.run([*alone, *command], check=True, capture_output=True, cwd=folder)
                return (mark.stat().st_mtime - began) * 1000

            ours()
            alone = _alone(runtime, folder)
            rounds = (lambda start=start: median(start() for _ in range(STARTS)) for start in (ours, theirs))
            return interleave(3, *rounds)


def cached_start() -> None:
    if os.geteuid() != 0 or not APPTAINER.exists():
        raise CannotRun("it needs root, and the runtimes that .ci/run installs")
    with tempfile.TemporaryDirectory(prefix="hirsel-bench-") as top, closing(Network(Path(top))) as network:
        host, registry = network.host("a"), Registry(Path(top, "registry"))
        registry.push("tools:1", {})
        equip(host, registry)
        for runtime in ("apptainer", "podman"):
            env = os.environ | {ON_THE_HOST: runtime, "HOME": top}
            env["PATH"] = path_with(runtime, env["PATH"])
            answer = subprocess.check_output([*host.prefix, sys.executable, *sys.argv], env=env)
            ours, theirs = json.loads(answer)
            measure = f"Starting a cached image with {runtime.title()}, from the keeper's spawn"
            compare(measure, ours, "The runtime alone", theirs, " ms", within(1.3))


if __name__ == "__main__" and ON_THE_HOST in os.environ:
    print(json.dumps(_measure(os.environ[ON_THE_HOST])))
elif __name__ == "__main__":
    main(cached_start)
