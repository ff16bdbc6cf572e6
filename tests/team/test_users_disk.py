"""A shared pool watches the disk of its users' folders, wherever that is."""

from rigs.pools import eventually

SAVE = 'mkdir -p "$HIRSEL_CHECKPOINT_DIR"; {} > "$HIRSEL_CHECKPOINT_DIR/weights"'


def test_the_users_disk_is_watched_cut_explained_and_cleared(team):
    root = team.machine("a")
    (disk := team.folder / "disk").mkdir()
    root.host.run("mount", "--no-mtab", "-t", "tmpfs", "-o", "size=24m,mode=777", "small", disk)
    root.configure(f'[node]\nusers_folder = "{disk}/users"\n')
    assert "only root can change" in root.refused("up", "--shared")
    root.host.run("chmod", "755", disk)
    root.hirsel("up", "--shared")
    alice, bob = team.user("alice"), team.user("bob")

    alice.hirsel("wait", alice.submit("seq", "1500000"))
    bob.hirsel("run", "sh", "-c", SAVE.format("head -c 10000000 /dev/zero"))
    eventually(lambda: "because the disk ran short" in alice.logs("1"))
    assert bob.show("2")["checkpoint_dir"].startswith(f"{disk}/users/")

    assert "write error" in bob.hirsel("run", "sh", "-c", SAVE.format("cat /dev/zero"), status=1).stderr
    eventually(lambda: "of checkpoints of job 3 (bob)" in (root.node()["reason"] or ""))
    waiting = alice.submit("echo", "room again")
    assert "belongs to bob" in alice.hirsel("prune", "3", status=None).stderr
    assert "by user, bob" in alice.show(waiting)["reason"]

    assert bob.json("prune", "3", "--checkpoints")["checkpoint_folders"] == 1
    assert alice.hirsel("attach", waiting).stdout == "room again\n"
    assert root.json("prune", "--checkpoints")["checkpoint_folders"] == 0
