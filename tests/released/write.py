"""Adds a store and a checkpoint in this release's formats, unless they are kept already.

    sudo .venv/bin/python tests/released/write.py

Run it whenever a format's version rises, and never change what is kept. It drives a real pool in namespaces
of its own, so that the files say nothing of the machine that wrote them. It needs the extra `test`.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from hirsel import connect
from hirsel.home.layout import Home

HERE = Path(__file__).resolve().parent
STAGE = Path("/srv")
HOME = STAGE / "pool"
HISTORY = "/v1/nodes/first/history"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
ENV = {"PATH": f"{STAGE}:/usr/bin:/bin", "HOME": str(STAGE), "HIRSEL_HOME": str(HOME), "GREETING": "hello"}
CONFIG = """\
[node]
name = "first"
labels = { room = "b12" }
cpus = 8
mem = "16GB"
address = "127.0.0.1"
simulate = "t4:3,a100-40gb+mig,v100-32gb+vgpu"
libvirt = "none"

[pool]
keep_for = "3650d"

[offerings.notebook]
gpu = "2GB"
gpu_model = ["t4"]
cap = 3

[quotas.default]
gpus = 4

[job]
grace = "5s"
"""


def hirsel(*words, status=0, cwd="/", **env):
    command = [sys.executable, "-m", "hirsel", *words]
    done = subprocess.run(command, env=ENV | env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == status, f"{words} exited with {done.returncode}: {done.stderr.decode()}"
    return done.stdout.decode().strip()


def submit(name, *words):
    return hirsel("submit", "--name", name, *words)


def fill_the_pool():
    """Returns a token."""
    (STAGE / "config.toml").write_text(CONFIG)
    (STAGE / "lines").write_text("one\ntwo words\n")
    hirsel("up", "--config", f"{STAGE}/config.toml", "--shared")
    hirsel("user", "suspend", "nobody", "--reason", "kept")
    hirsel("down")
    Path(Home(str(HOME)).shared_mark).unlink()  # only the suspension needed a shared pool
    hirsel("up", "--config", f"{STAGE}/config.toml", "--listen", "127.0.0.1:0")
    second = {"HIRSEL_HOME": f"{STAGE}/second"}
    hirsel("join", hirsel("invite"), "--name", "second", "--cpus", "2", "--mem", "4GB", **second)
    hirsel("node", "drain", "second")
    hirsel("down", **second)

    hirsel("offering", "add", "small", "--gpu", "4GB", "--isolated", "--cap", "2")
    hirsel("quota", "set", "nobody", "--gpus", "1", "--offering", "1g.5gb=2")
    for offering in ("notebook", "1g.5gb", "nvidia-357"):
        hirsel("lease", "--offering", offering, "--holder", f"holder of {offering}", "--token", offering)
    hirsel("release", hirsel("lease", "--offering", "1GB", "--holder", "gone").split()[0])

    hirsel("wait", submit("succeeded", "--gpu", "small", "sh", "-c", "sleep 1; echo $GREETING"))
    hirsel("wait", submit("failed", "--retries", "1", "sh", "-c", "echo broken; exit 3"), status=1)
    hirsel("wait", submit("late", "--time", "1s", "sleep", "60"), status=1)
    hirsel(
        "wait", submit("array", "--gpu", "0.25", "--array", "0-6:2", "test", "{index}", "!=", "4"), status=1
    )
    saving = ("--mpi", "-n", "2", "--checkpoint-dir", f"{STAGE}/checkpoint", "python", f"{STAGE}/sample.py")
    hirsel("wait", submit("saved", *saving))
    (STAGE / "rows.csv").write_text("model,width\nsmall,8\nlarge,64\n")
    report = """echo '{"loss": {width}.{seed}}' >> $HIRSEL_RESULTS"""
    sweep = ("--gpu", "auto", "--each-row", f"{STAGE}/rows.csv", "--grid", "seed=1-2", "sh", "-c", report)
    hirsel("wait", submit("sweep", *sweep))
    hirsel(
        "slurm", "sbatch", "--wait", "-J", "batch", "-o", "/dev/null", "--comment=kept", "--wrap=srun true"
    )
    until_again = "test $HIRSEL_ATTEMPT = 2 || { echo started; exec sleep 600; }"
    running = submit("running", "--gpu", "1", "sh", "-c", until_again)
    submit("queued", "--after", running, "--priority", "5", "sh", "-c", "echo $GREETING")
    held = submit("held", "--after", running, "--each-line", f"{STAGE}/lines", "echo", "{line}")
    hirsel("hold", held)
    hirsel("hold", submit("held sweep", "--after", running, "--port", *sweep))
    hirsel("cancel", submit("cancelled", "--after", running, "true"))
    (project := STAGE / "project").mkdir()
    (project / "note").write_text("as submitted\n")
    copied = ("--name", "held snapshot", "--after", running, "--snapshot", "cat", "note")
    hirsel("hold", hirsel("submit", *copied, cwd=project))
    hirsel("wait", submit("notifying", "--notify", "json://127.0.0.1:8000/kept", "true"))  # nothing listens
    in_ten_years = ("--until", "+3651d", "--reason", "kept")
    hirsel("reserve", "--gpu", "1", "--gpu-model", "t4", "--from", "+3650d", *in_ten_years)
    while not hirsel("logs", running):
        time.sleep(0.1)
    token = hirsel("token", "create", "--name", "kept")
    hirsel("token", "create", "--name", "looks", "--read-only", "--expires", "3650d")
    return token


def what_it_says():
    """Each command's answer, by its words."""
    hirsel("down", "--keep-jobs")  # which stores the usage so far
    hirsel("up")
    questions = ["jobs --all", "offerings", "leases", "quota list", "token list", "usage --since 3650d"]
    questions += ["reservations", "user list", "audit --since 3650d"]
    for job in json.loads(hirsel("jobs", "--all", "--json")):
        questions += [f"show {job['id']}", *([f"jobs {job['id']} --all"] if "tasks" in job else [])]
        questions += [f"results {job['id']}"] * (job["name"] == "sweep")
    return {words: json.loads(hirsel(*words.split(), "--json")) for words in questions}


def past_readings():
    """The last hour of the first node's readings, without the step that is still under way."""
    with connect(HOME) as pool:
        cards = []
        while not any(any(card["leased_bytes"]) for card in cards):
            time.sleep(1)
            hour = pool.request("GET", HISTORY)
            cards = [{"uuid": x["uuid"], "leased_bytes": x["leased_bytes"][:-1]} for x in hour["cards"]]
    return {"until": hour["start"] + hour["step"] * len(cards[0]["leased_bytes"]), "cards": cards}


def keep_store(token):
    record = {"token": token, "answers": what_it_says(), "readings": past_readings()}
    hirsel("backup", f"{STAGE}/backup.zip")
    hirsel("down", "--keep-jobs")
    with contextlib.closing(sqlite3.connect(HOME / "pool.db")) as store:
        (version,) = store.execute("PRAGMA user_version").fetchone()
        (kept := STAGE / f"kept/store-{version}").mkdir(parents=True)
        store.execute("VACUUM INTO ?", (str(kept / "pool.db"),))
    shutil.copy(HOME / "readings.db", kept)
    shutil.copy(STAGE / "backup.zip", kept)
    shutil.copytree(HOME / "snapshots", kept / "snapshots")
    own = HOME / "hosts" / socket.gethostname()
    shutil.copytree(own / "logs", kept / "host/logs")
    for name in ("node-id", "devices.json"):
        shutil.copy(own / name, kept / "host")
    shutil.copy(STAGE / "config.toml", kept)
    (kept / "record.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")


def keep_checkpoint():
    (manifest,) = STAGE.glob("checkpoint/*/manifest.json")
    version = json.loads(manifest.read_text())["version"]
    shutil.copytree(manifest.parent, STAGE / f"kept/checkpoint-{version}" / manifest.parent.name)


def text_in(path):
    if not zipfile.is_zipfile(path):
        return path.read_text("latin-1")
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist())).decode("latin-1")


def main():
    if os.getpid() != 1:
        apart = ["unshare", "--uts", "--net", "--mount", "--pid", "--fork", "--mount-proc"]
        os.execvp("unshare", [*apart, sys.executable, __file__])
    boot = BOOT_ID.read_text().strip()
    private = [socket.gethostname(), boot, sys.prefix, sys.base_prefix, str(HERE.parents[1])]
    socket.sethostname("first")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for folder in (STAGE, "/run"):
        subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "stage", folder], check=True)
    (STAGE / "boot").write_text("00000000-0000-4000-8000-000000000000\n")
    subprocess.run(["mount", "--no-mtab", "--bind", STAGE / "boot", BOOT_ID], check=True)
    shutil.copy(HERE / "sample.py", STAGE)
    (STAGE / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (STAGE / "python").chmod(0o755)

    keep_store(fill_the_pool())
    keep_checkpoint()
    for path in filter(Path.is_file, (STAGE / "kept").rglob("*")):
        text = text_in(path)
        leaked = [word for word in private if re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", text)]
        assert not leaked, f"{path} tells of this machine: {leaked}"
    for folder in (STAGE / "kept").iterdir():
        if not (HERE / folder.name).exists():
            shutil.copytree(folder, HERE / folder.name)
            print(f"wrote {HERE / folder.name}")


if __name__ == "__main__":
    main()
