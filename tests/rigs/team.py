"""A shared pool with real Unix users, who exist only on its test hosts.

root = team.start("--simulate", "t4:2")     # on host `a`, which knows alice, bob and admin
team.user("alice").hirsel("run", "id")
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import hirsel
from rigs.lab import PORT
from rigs.pools import Home

UIDS = {"alice": 61001, "bob": 61002, "admin": 61003}
LAB_GROUP = 61100
"""Alice is in it."""
SOCKET = "/run/hirsel/api.sock"


def add_users(host, users, folder):
    """Give a host these accounts, and a /run and /var/lib of its own. All must be able to enter `folder`."""
    passwd = [f"{user}:x:{uid}:{uid}::{folder}:/bin/sh" for user, uid in users.items()]
    group = [*(f"{user}:x:{uid}:" for user, uid in users.items()), f"lab:x:{LAB_GROUP}:alice"]
    for file, lines in (("passwd", passwd), ("group", group)):
        copy = folder / f"{host.name}.{file}"
        copy.write_text(Path("/etc", file).read_text() + "\n".join(lines) + "\n")
        copy.chmod(0o644)
        host.run("mount", "--no-mtab", "--bind", copy, f"/etc/{file}")
    for place in ("/run", "/var/lib"):
        host.hide(place, "mode=755")
    _open_the_way(host)


def _open_the_way(host):
    """Let users run this Python, even if it lies in a folder that is root's alone."""
    places = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(hirsel.__file__).parent)}
    shut = {place: [up for up in place.parents if not up.stat().st_mode & 0o001] for place in places}
    for top in {ups[-1] for ups in shut.values() if ups}:
        stash = tempfile.mkdtemp(dir=host.tmp)
        host.run("mount", "--no-mtab", "--bind", top, stash)
        host.hide(top, "mode=755")
        for place in sorted(place for place in places if top in place.parents):
            host.run("sh", "-c", 'umask 022; mkdir -p "$0"', place)
            host.run("mount", "--no-mtab", "--bind", Path(stash, place.relative_to(top)), place)


def becoming(uid):
    """The words that go before a command, to run it as that user."""
    return "setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups", "env", "TMPDIR=/tmp"


class Team:
    def __init__(self, lab, tag):
        self.lab, self._tag, self.machines = lab, tag, {}
        self.folder = Path(tempfile.mkdtemp(prefix="team-", dir="/tmp"))  # pytest's own are root's alone
        self.folder.chmod(0o755)
        self._uids = {}

    def machine(self, name, users=UIDS, env=None):
        """Root's view of a new host. Its users' ids need not be those of other hosts."""
        home = self.machines[name] = self.lab.machine(name, env=env)
        self._uids[name] = users
        add_users(home.host, users, self.folder)
        return home

    def start(self, *options, config="", env=None):
        self.lab.head = root = self.machine("a", env=env)
        root.configure(f'[node]\nprobe_every = "0.3s"\n[pool]\nadmins = ["admin"]\n{config}')
        root.hirsel("up", "--shared", "--listen", f"0.0.0.0:{PORT}", "--cpus", "16", *options)
        return root

    def join(self, name, *options, users=UIDS):
        home = self.machine(name, users)
        home.hirsel("join", self.lab.head.hirsel("invite").stdout.strip(), *options)
        return home

    def user(self, name, on="a", env=None):
        """With no HIRSEL_HOME, unless `env` has one, so that they find the shared pool."""
        uid, folder = self._uids[on][name], self.folder / f"{name}-{self._uids[on][name]}"
        own = {"HIRSEL_HOME": None, "HOME": str(folder)} | (env or {})
        home = Home(folder, self._tag, prefix=(*self.machines[on].host.prefix, *becoming(uid)), env=own)
        os.chown(folder, uid, uid)
        folder.chmod(0o700)
        return home


@pytest.fixture
def team(lab, tag):
    team = Team(lab, tag)
    yield team
    for machine in team.machines.values():
        machine.host.kill_everything()
    shutil.rmtree(team.folder)
