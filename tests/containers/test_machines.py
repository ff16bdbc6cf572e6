"""Images on several test hosts, each with private disks and a registry on its own loopback."""

import os

import psutil

from rigs.containers import ADDRESS, Registry, equip, in_containers, path_with
from rigs.pools import eventually
from rigs.team import UIDS

IMAGE = f"{ADDRESS}/tools:1"


def test_a_gang_from_a_laptop_runs_its_snapshot_in_an_image_on_nodes_that_have_neither(team):
    """The pool is shared, so the runtimes run as alice: Apptainer on `a`, and Podman on `b`."""
    registry = Registry(team.folder / "registry")
    digest = registry.push("tools:1", {"/version": "image\n"})
    root = team.start(env={"PATH": path_with("apptainer", os.environ["PATH"])})
    nodes = root, team.join("b")
    token = team.user("alice").hirsel("token", "create").stdout.strip()
    laptop = team.lab.machine("laptop", env={"HIRSEL_TOKEN": token, "GIT_CONFIG_GLOBAL": os.devnull})
    (project := laptop.folder / "project").mkdir()
    for node in nodes:
        equip(node.host, registry)
        node.host.hide(laptop.folder)
        node.host.run("install", "-d", "-o", "alice", "/var/lib/alice")
        passwd = team.folder / f"{node.host.name}.passwd"
        passwd.write_text(passwd.read_text().replace(f"::{team.folder}:", "::/var/lib/alice:", 1))

    def commit(word):
        meet = (
            'nc -l -p "$MASTER_PORT" </dev/null',
            'until hostname | nc "$MASTER_ADDR" "$MASTER_PORT"; do :; done',
        )
        script = f'if [ "$RANK" = 0 ]; then {meet[0]}; else {meet[1]}; fi > met$RANK'
        (project / "go").write_text(f"#!/bin/sh\n{script}\n(echo {word}; cat /version) > rank$RANK\n")
        (project / "go").chmod(0o755)
        git = "git -c user.name=a -c user.email=a@example.org"
        steps = f"git init -q && git checkout -qb {word} && git add go && {git} commit -qm {word}"
        return laptop.execute("sh", "-c", f"{steps} && git rev-parse HEAD", cwd=project).stdout.strip()

    submitted = commit("old")
    options = "--snapshot", "--clean-env", "--image", IMAGE, "-n", "2", "--nodes", "2", "--begin", "+1h"
    job = laptop.submit(*options, "./go", cwd=project)
    commit("new")
    assert laptop.show(job)["state"] == "queued"
    laptop.hirsel("update", job, "--begin", "+1s")
    ended = laptop.ended(job)
    assert ended["state"] == "succeeded", (ended["reason"], laptop.logs(job))
    assert (ended["commit"], ended["image"]["digest"]) == (submitted, digest)

    laptop.hirsel("fetch", job, into := laptop.folder / "results")
    files = {path.name: path.read_text() for path in into.iterdir()}
    assert files["rank0"] == files["rank1"] == "old\nimage\n"
    assert files["met0"] == ended["ranks"][1]["node"] + "\n"
    assert [registry.downloads(node.host, digest) for node in nodes] == [1, 1]
    (sif,) = root.host.seen_here("/var/lib/hirsel-users").glob("*/alice/images/*.sif")
    store = nodes[1].host.seen_here("/var/lib/alice/.local/share/containers")
    assert sif.stat().st_uid == store.stat().st_uid == UIDS["alice"]


def test_roots_container_is_frozen_when_its_node_is_cut_off_and_killed_when_that_is_back(lab, tmp_path):
    registry = Registry(tmp_path / "registry")
    registry.push("tools:1", {})
    a = lab.start(requeue_after=6)
    b = lab.machine("b")
    equip(b.host, registry)
    b.hirsel("join", lab.invitation)
    job = a.submit("--image", IMAGE, "--on", "b", "sh", "-c", "setsid sleep 1000 & exec sleep 1000")
    eventually(lambda: len(in_containers(b.host)) == 2)

    lab.network.partition([b.host])
    eventually(lambda: [psutil.Process(pid).status() for pid in in_containers(b.host)] == ["stopped"] * 2)
    eventually(lambda: lab.show(job)["state"] == "queued")
    a.hirsel("cancel", job)
    lab.network.heal()
    eventually(lambda: not in_containers(b.host))
    eventually(lambda: b.execute("podman", "ps", "--all", "--quiet").stdout == "")
