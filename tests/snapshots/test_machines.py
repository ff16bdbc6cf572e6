"""Snapshots between test hosts with private disks."""

import os

from rigs.pools import eventually


def test_a_gang_from_a_laptop_runs_its_snapshot_on_nodes_that_lack_the_project(lab, project, tmp_path):
    a, b = lab.pool("ab", "--cpus", "1")
    laptop = lab.machine("laptop")
    laptop.env |= {"HIRSEL_TOKEN": a.hirsel("token", "create").stdout.strip()}
    script = "#!/bin/sh\ncksum < large > same; echo $HIRSEL_NODE > each; echo old > rank$RANK\n"
    project.commit({"go": script, "large": os.urandom(5 * 2**20)})
    for node in (a, b):
        node.host.hide(project.path)
    here = {"cwd": project.path}
    assert (
        "--snapshot brings the project" in laptop.hirsel("run", "./go", status=127, cwd=project.path).stderr
    )

    job = laptop.submit("--snapshot", "--clean-env", "--nodes", "2", "--begin", "+1h", "./go", **here)
    project.commit({"go": "#!/bin/sh\nexit 1\n"})
    laptop.hirsel("update", job, "--begin", "+1s")
    assert lab.ended(job).state == "succeeded"
    laptop.hirsel("fetch", job, into := tmp_path / "results")
    files = {path.name: path.read_text() for path in into.iterdir()}
    assert files.pop("same") == laptop.execute("sh", "-c", "cksum < large", **here).stdout
    assert (files.pop("rank0"), files.pop("rank1")) == ("old\n", "old\n")
    assert files in ({"each": "a\n", "each.from-b": "b\n"}, {"each": "b\n", "each.from-a": "a\n"})

    (trees,) = b.path.glob("hosts/*/trees")
    b.host.hide(trees, "size=2m")
    full = laptop.hirsel("run", "--snapshot", "--on", "b", "true", status=126, **here).stderr
    assert "cannot unpack its snapshot" in full and "No space left" in full
    assert not os.listdir(b.host.seen_here(trees))
    a.host.hide(a.path / "snapshots", "size=12m")
    project.write({"larger": os.urandom(20 * 2**20)})
    assert "too full for the snapshot" in laptop.refused("submit", "--snapshot", "true", status=125, **here)
    assert sum(x.stat().st_size for x in a.host.seen_here(a.path / "snapshots").iterdir()) < 2**20

    b.hirsel("down")
    eventually(lambda: "it does not answer" in laptop.hirsel("fetch", job, into, status=None).stderr)
    assert "node b may hold files" in laptop.hirsel("prune", job, status=1).stderr


def test_only_its_owner_reads_a_snapshot_in_a_shared_pool(team):
    team.start()
    alice, admin = team.user("alice"), team.user("admin")
    alice.execute("sh", "-c", "mkdir p; echo secret > p/code")
    line = "cat code; echo $HOME; stat -c %U code . > out; pwd"
    done = alice.hirsel("run", "--snapshot", "--clean-env", "--cwd", "p", "sh", "-c", line)
    secret, home, tree = done.stdout.split()
    assert (secret, home) == ("secret", str(team.folder))
    assert "Permission denied" in admin.execute("cat", f"{tree}/code", status=1).stderr
    for options in ((), ("--code",)):
        assert "belongs to alice" in admin.refused("fetch", "1", "copy", *options)
    alice.hirsel("fetch", "1", "copy")
    assert (alice.folder / "copy/out").read_text() == "alice\nalice\n"
