"""`hirsel service install` writes a unit that systemd accepts, and that starts the pool."""

import json
import os
import shlex
import shutil
import socket
import subprocess

import pytest

from rigs.needs import need, need_root
from rigs.pools import TAG

AWKWARD = 'a b%h $HOME "c" \\n;é'


def verify(home, text, *flags):
    """What systemd makes of the unit. It must have no complaint."""
    need(shutil.which("systemd-analyze"), "needs systemd-analyze")
    (unit := home.folder / "hirsel.service").write_text(text)
    words, env = (
        ("systemd-analyze", "verify", "--man=no", *flags, unit),
        {"XDG_RUNTIME_DIR": str(home.folder)},
    )
    assert "hirsel.service" not in home.execute(*words, env=env).stderr
    return home.execute(*words, env=env | {"SYSTEMD_LOG_LEVEL": "debug"}).stdout


def test_a_users_unit_is_written_once_and_starts_the_same_pool(home):
    said = home.hirsel("service", "install", "--name", "desk", "--cpus", "3").stderr
    path = home.folder / "config/systemd/user/hirsel.service"
    text = path.read_text()
    assert str(path) in said and "systemctl --user enable hirsel" in said
    verify(home, text, "--user")

    assert home.json("service", "install", "--name", "desk", "--cpus", "3")["unit"] == text
    assert "--force" in home.refused("service", "install") and path.read_text() == text
    home.hirsel("service", "install", "--force")
    assert "desk" not in path.read_text()

    settings = [line.partition("=")[::2] for line in text.splitlines()]
    env = dict(shlex.split(value)[0].split("=", 1) for key, value in settings if key == "Environment")
    env |= {TAG: home.tag, "NOTIFY_SOCKET": f"@{home.tag}", "PATH": os.defpath, "CUDA_VISIBLE_DEVICES": ""}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{home.tag}")
        systemd.settimeout(120)
        service = subprocess.Popen(shlex.split(dict(settings)["ExecStart"]), env=env, cwd="/")
        assert systemd.recv(100) == b"READY=1"
    assert (home.node()["name"], home.node()["cpus"], home.controller_pid()) == ("desk", 3, service.pid)
    home.hirsel("down")
    assert service.wait(60) == 0


def test_paths_reach_systemd_unchanged(home):
    (config := home.folder / AWKWARD).write_text("")
    words = ("service", "install", "--system", "--user", "daemon", "--config", config, "--print")

    dump = verify(home, home.hirsel(*words, env={"HIRSEL_HOME": f"/srv/{AWKWARD}"}).stdout)

    assert f"Environment: HIRSEL_HOME=/srv/{AWKWARD}\n" in dump and "User: daemon\n" in dump
    assert r'a b%h \$\$HOME \"c\" \\n;é"' in dump  # systemd quotes it anew, and undoes `$$` at the start
    assert not list(home.folder.glob("config/systemd"))


def test_the_systems_unit(team):
    need_root("to write in a private /etc/systemd")
    root = team.machine("a")
    root.host.run(
        "sh", "-c", "mount --no-mtab -t tmpfs -o mode=755 private /etc/systemd && mkdir /etc/systemd/system"
    )

    assert "sudo" in team.user("alice").refused("service", "install", "--system")
    answer = json.loads(root.hirsel("service", "install", "--system", "--shared", "--json").stdout)

    text = root.execute("cat", "/etc/systemd/system/hirsel.service").stdout
    assert text == answer["unit"] and "--shared" in text and "User=" not in text
    assert "WantedBy=multi-user.target" in text and "After: network-online.target" in verify(root, text)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--shared"], "add --system"),
        (["--system", "--user", "no-such-user"], "not a user of this machine"),
        (["--system", "--shared", "--user", "nobody"], "it is root's"),
        (["--mem", "lots"], "--mem 'lots'"),
        (["--simulate", "t4\nExecStartPre=/bin/false"], "cannot hold"),
    ],
)
def test_bad_input_is_refused(home, words, cause):
    assert cause in home.refused("service", "install", "--print", *words)
