"""`--image` with real Apptainer and real Podman, run by a user without root on a test host."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import hirsel
from hirsel.model.units import GIB
from rigs.containers import (
    ADDRESS,
    APPTAINER,
    LOCKED_ADDRESS,
    LOGIN,
    Registry,
    auth_file,
    equip,
    in_containers,
    path_with,
    unpack,
)
from rigs.mpi import hosts_of_one_world
from rigs.nvml import FakeNvml
from rigs.pools import PYTHON, alive, eventually, kill
from rigs.team import UIDS

IMAGE = f"{ADDRESS}/tools:1"
both = pytest.mark.parametrize("runtime", ["apptainer", "podman"])


@pytest.fixture
def registry(team):
    return Registry(team.folder / "registry")


@pytest.fixture
def alice(team, registry, runtime):
    """She has a pool of her own, with two cards of the stand-in NVML, which a CDI file describes."""
    host = team.machine("a").host
    equip(host, registry)
    alice, nvml = team.user("alice"), FakeNvml(team.folder)
    alice.host, alice.cards = host, [nvml.add_card() for _ in range(2)]
    devices = [{"name": x.uuid, "containerEdits": {"env": [f"CDI_CARD={x.uuid}"]}} for x in alice.cards]
    host.run("mkdir", "/run/cdi")
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    host.seen_here("/run/cdi/nvidia.json").write_text(json.dumps(spec))
    alice.env |= nvml.env | {"HIRSEL_HOME": str(alice.path), "PATH": path_with(runtime, alice.env["PATH"])}
    alice.execute("mkdir", "tmp")
    alice.prefix += (f"TMPDIR={alice.folder}/tmp",)
    del alice.env["CUDA_VISIBLE_DEVICES"]
    alice.hirsel("up", "--cpus", "8")
    return alice


def assert_nothing_is_left(user, runtime):
    assert not in_containers(user.host)
    eventually(lambda: not [pid for pid in user.host.pids() if name_of(pid) in ("conmon", "squashfuse_ll")])
    eventually(lambda: not list(user.folder.glob("tmp/hirsel-container-*")))
    if runtime == "podman":
        eventually(lambda: user.execute("podman", "ps", "--all", "--quiet").stdout == "")


def name_of(pid):
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return None


def python_mounts():
    """The options that bring this Python and its packages into an image that has only BusyBox."""
    python = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(Path(hirsel.__file__).parents[1])}
    return [f"--mount={path}:ro" for path in python if os.path.exists(path)]


def pause_process(user):
    return int(user.host.seen_here(f"/run/user/{UIDS['alice']}/libpod/tmp/pause.pid").read_text())


@both
def test_exec_enters_the_ranks_own_container(alice, registry, runtime):
    registry.push("tools:1", {"/version": "one"})
    job = alice.submit("--image", IMAGE, "sh", "-c", "echo private > /tmp/note; touch ready; exec sleep 600")
    eventually((alice.folder / "ready").exists)
    line = "cat /version /tmp/note; echo $FROM_IMAGE $HIRSEL_JOB_ID $PWD; pidof sleep | wc -w; exit 3"
    done = alice.hirsel("exec", job, "sh", "-c", line, status=3)
    assert done.stdout == f"oneprivate\nyes {job} {alice.folder}\n1\n"
    assert "cannot run podman" in alice.refused("exec", job, "podman", status=127)
    shell = alice.start("exec", job, "--tty", stdin=subprocess.PIPE)
    shell.stdin.write("[ -t 0 ] && echo $((6 * 7))\n"), shell.stdin.flush()
    assert any("42" in line for line in shell.stdout)
    alice.hirsel("cancel", job)
    assert alice.ended(job)["state"] == "cancelled" and shell.wait(60)
    assert_nothing_is_left(alice, runtime)


@both
def test_a_rank_runs_in_its_image_as_any_rank_does(alice, registry, runtime, team):
    digest = registry.push("tools:1", {"/version": "one"})
    data = team.folder / 'da,ta "1"'
    data.mkdir(0o777)
    data.chmod(0o777)
    (data / "x").write_text("mounted\n")
    script = """
        echo '{"inside": 1}' >> "$HIRSEL_RESULTS"
        cat /version /data/x -; echo "$FROM_IMAGE|$ODD|$CUDA_VISIBLE_DEVICES|$CDI_CARD|$PYTHONPATH"
        touch /data/y 2>/dev/null && echo writable; test -e /usr/bin/podman && echo host
        touch ~/a /tmp/b made; mkdir -p "$HIRSEL_CHECKPOINT_DIR"; touch "$HIRSEL_CHECKPOINT_DIR/saved"; exit 7
    """
    odd = '$(id) "a,b\nc'
    options = "--image", IMAGE, "--gpu", "1", "--mount", f"{data}:/data:ro"
    env = {"ODD": odd, "PYTHONPATH": "/on/the/host"}
    done = alice.hirsel("run", *options, "sh", "-c", script, input="typed\n", env=env, status=7)
    job = alice.show(1)
    card = job["ranks"][0]["gpus"][0]
    cards = f"{card['uuid']}|{card['uuid']}" if runtime == "podman" else f"{card['index']}|"
    assert done.stdout == f"onemounted\ntyped\nyes|{odd}|{cards}|\n"
    assert f"is pulling {IMAGE}" in done.stderr
    assert job["image"]["digest"] == digest and f"{IMAGE}@{digest}" in alice.hirsel("show", 1).stdout
    assert (alice.folder / "made").stat().st_uid == UIDS["alice"]
    assert Path(job["checkpoint_dir"], "saved").exists() and job["results"] == {"inside": 1}

    # A tag that moves does not move a job, and a node pulls an image once.
    script = "cat /version; until [ -e moved ]; do sleep 0.1; done"
    array = alice.submit("--image", IMAGE, "--array", "0-1%1", "sh", "-c", script)
    eventually(lambda: alice.logs(f"{array}.0"))
    registry.push("tools:1", {"/version": "two"})
    (alice.folder / "moved").touch()
    assert alice.ended(array)["state"] == "succeeded" and alice.logs(f"{array}.1") == "one"
    assert registry.downloads(alice.host, digest) == 1

    typed = "test -t 0 && cat /version; exit 3\n"
    assert "two" in alice.hirsel("shell", "--image", IMAGE, input=typed, status=3).stdout
    assert_nothing_is_left(alice, runtime)
    assert f"runs through {APPTAINER if runtime == 'apptainer' else '/usr/bin'}/{runtime}" in (
        alice.hirsel("doctor", status=None).stdout
    )


@both
def test_a_container_is_signalled_and_killed_with_its_rank(alice, registry, runtime):
    registry.push("tools:1", {"/version": "one"})
    script = """
        trap 'echo usr1' USR1; trap 'echo term; sleep 0.3; cat /version' TERM
        (trap '' TERM; exec setsid sleep 1000) & echo ready; while :; do sleep 0.1; done 2>/dev/null
    """

    def running(*options):
        job = alice.submit("--image", IMAGE, *options, "sh", "-c", script)
        eventually(lambda: "ready" in alice.logs(job))
        return job

    job = running("--gpu", "8GB")
    pid = min(in_containers(alice.host), key=lambda pid: (name_of(pid) != "sh", pid))
    alice.cards[alice.show(job)["ranks"][0]["gpus"][0]["index"]].set_processes({pid: 3 * GIB})
    eventually(lambda: alice.show(job)["usage"]["peak_gpu_memory_bytes"] == 3 * GIB)
    pause = pause_process(alice) if runtime == "podman" else None
    alice.hirsel("signal", job, "USR1")
    eventually(lambda: "usr1" in alice.logs(job))
    alice.hirsel("cancel", job)
    eventually(lambda: "one" in alice.logs(job))  # its image is still there during the grace time
    alice.hirsel("cancel", job, "--grace", "0s")
    assert (alice.ended(job)["exit_code"], alice.logs(job)) == (137, "ready\nusr1\nterm\none")
    assert_nothing_is_left(alice, runtime)

    # With the agent stopped, no other keeper comes to end what the dead one left.
    job = running("--no-requeue")
    (daemon,), (keeper,) = alice.processes("daemon"), alice.processes("node.keeper")
    daemon.suspend()
    kill(keeper.pid)
    eventually(lambda: not in_containers(alice.host))
    daemon.resume()
    assert "keeper died" in alice.ended(job)["reason"]
    assert_nothing_is_left(alice, runtime)
    if pause:
        assert alive(pause) and pause_process(alice) == pause
    assert alice.hirsel("run", "--image", IMAGE, "cat", "/version").stdout == "one"


@both
def test_files_and_folders_are_images_and_bad_ones_are_explained(alice, registry, runtime):
    (cache := alice.path / "hosts/a/images").mkdir()
    alice.host.hide(cache, f"size=32m,uid={UIDS['alice']}")
    unpack(alice.folder / "rootfs", {"/version": "folder"})
    subprocess.run(["chown", "-hR", "{0}:{0}".format(UIDS["alice"]), alice.folder / "rootfs"], check=True)
    alice.execute(APPTAINER / "apptainer", "build", "env.sif", "rootfs", env={"PATH": f"{APPTAINER}:/bin"})
    for image in ("rootfs", "env.sif"):
        assert alice.hirsel("run", "--image", image, "cat", "/version").stdout == "folder"

    def problem(*options):
        return alice.hirsel("run", *options, "true", status=None).stderr

    assert f"there is no image {alice.folder}/gone.sif" in problem("--image", "gone.sif")
    assert "there is no /gone to mount" in problem("--image", "rootfs", "--mount", "/gone:/data")
    assert f"there is no image {ADDRESS}/gone:1" in problem("--image", f"{ADDRESS}/gone:1")
    assert "cannot reach the registry 127.0.0.1:5057" in problem("--image", "127.0.0.1:5057/tools:1")

    registry.push("tools:1", {"/version": "locked"})
    registry.serve(alice.host, LOCKED_ADDRESS)
    locked, logins = f"{LOCKED_ADDRESS}/tools:1", alice.folder / "auth.json"
    assert "wants a login" in problem("--image", locked)
    alice.env["REGISTRY_AUTH_FILE"] = str(logins)
    logins.write_text(auth_file(LOCKED_ADDRESS, LOGIN[0], "wrong"))
    assert f"refused the login of alice from {logins}" in problem("--image", locked)
    logins.write_text(auth_file(LOCKED_ADDRESS, *LOGIN))

    room = shutil.disk_usage(seen := alice.host.seen_here(cache)).free
    (seen / "ballast").write_bytes(bytes(room - 2**16))
    assert "the disk is full" in problem("--image", locked)
    assert not [*seen.glob("*.partial"), *seen.glob("*.sif")]
    (seen / "ballast").unlink()
    assert alice.hirsel("run", "--image", locked, "cat", "/version").stdout == "locked"


TRAIN = """
import time
from hirsel.checkpoint import Checkpointer

with Checkpointer({"weights": [1]}, every="1h") as checkpoints:
    for step in checkpoints.steps(10**6):
        print("step", flush=True)
        time.sleep(0.5)
"""


@both
def test_a_stopped_rank_saves_a_last_checkpoint_and_a_cancelled_pull_leaves_nothing(alice, registry, runtime):
    digest = registry.push("tools:1", {})
    (layer,) = registry.folder.glob(f"**/_layers/sha256/{registry.layer_of(digest)[7:]}/link")
    cache, content = alice.path / "hosts/a/images", layer.read_bytes()
    layer.unlink()
    os.mkfifo(layer)  # on which the registry waits
    job = alice.submit("--image", IMAGE, "true")
    eventually(lambda: "is pulling" in alice.show(job)["reason"] and list(cache.glob("*.partial")))
    alice.hirsel("cancel", job)
    assert alice.ended(job)["state"] == "cancelled"
    eventually(lambda: [path.suffix for path in cache.iterdir()] == [".lock"])
    layer.unlink()
    layer.write_bytes(content)

    job = alice.submit(
        "--image", IMAGE, *python_mounts(), "sh", "-c", '"$0" -c "$1"; sleep 1000', PYTHON, TRAIN
    )
    eventually(lambda: "step" in alice.logs(job))
    alice.hirsel("cancel", job)
    assert alice.ended(job)["checkpoint_step"] >= 1


@both
def test_mpi_ranks_in_images_are_one_world(alice, registry, runtime, mpi_program):
    registry.push("tools:1", {})
    program = shutil.copy(mpi_program(), alice.folder)
    options = "--image", IMAGE, *python_mounts(), "-n", "2", "--mpi", "--time", "40s"
    assert hosts_of_one_world(alice.hirsel("run", *options, program).stdout, 2) == ["a", "a"]


CLIENT = """
import json, os, socket, sys, hirsel, beside

with hirsel.connect() as pool, pool.executor(max_workers=1, port=True, **json.loads(sys.argv[1])) as executor:
    print(executor.submit(lambda: open("/version").read()).result(), executor.submit(beside.listen).result())
    with pool.job(1).forward() as local, socket.create_connection(("127.0.0.1", local.port)) as connection:
        executor.submit(beside.answer)
        print(connection.recv(9).decode())
"""
BESIDE = """
import os, socket

def listen():
    global server
    server = socket.create_server(("127.0.0.1", int(os.environ["HIRSEL_PORT"])))
    return "listens"

def answer():
    server.accept()[0].sendall(b"answers")
"""


@both
def test_a_function_runs_in_an_image_and_its_port_is_forwarded(alice, registry, runtime):
    registry.push("tools:1", {"/version": "one"})
    (alice.folder / "beside.py").write_text(BESIDE)
    mounts = [each.removeprefix("--mount=") for each in python_mounts()]

    done = alice.execute(
        PYTHON, "-c", CLIENT, json.dumps({"image": IMAGE, "mount": mounts, "python": PYTHON})
    )

    assert done.stdout == "one listens\nanswers\n" and alice.show(1)["state"] == "succeeded"
