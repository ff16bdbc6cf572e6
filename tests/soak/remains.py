"""What the machines still hold, once every job has ended and once the pool is down."""

import contextlib
import glob
import shutil

import psutil


def in_an_idle_pool(bed):
    with bed.api() as pool:
        leases = [f"{each['id']} is {each['state']}: {each['problem']}" for each in pool.leases()]
        leases += [f"{each['used']} of {each['name']} in use" for each in pool.offerings() if each["used"]]
    machines = bed.machines.values()
    return {
        "lease": leases,
        "device": [f"vGPU {key} on {m.name}" for m in machines if m.sysfs for key in m.sysfs.vgpus()],
        "process": [
            each for m in machines for each in _described(m) if "hirsel." not in each and "prte" not in each
        ],
    }


def after_down(bed, lives):
    machines = bed.machines.values()
    files = {machine.name: list((machine.disk / "hosts").rglob("*")) for machine in machines}
    return {
        "process": [each for machine in machines for each in _described(machine)],
        "socket": [f"port {port} on {m.name}" for m in machines for port in m.host.listening_ports()]
        + [f"{path.name} on {name}" for name, paths in files.items() for path in paths if path.is_socket()],
        "file": _scratch(lives)
        + [f"{p.name} on {name}" for name, paths in files.items() for p in paths if p.suffix == ".partial"],
    }


def clear_scratch(lives):
    for folder in _scratch(lives):
        shutil.rmtree(folder, ignore_errors=True)


def _scratch(lives):
    """The hosts share /tmp and /dev/shm with the machine. A rank's mark says how its keeper names things."""
    keepers = {life.intents["began"].get("mark", 0) >> 32 for life in lives}
    patterns = (f"{top}/hirsel-mpi-{keeper:x}-*" for top in ("/tmp", "/dev/shm") for keeper in keepers)
    return [path for pattern in patterns for path in glob.glob(pattern)]


def _described(machine):
    for process in machine.processes():
        with contextlib.suppress(psutil.Error):
            yield f"{process.pid} on {machine.name}: {' '.join(process.cmdline())[:200]}"
