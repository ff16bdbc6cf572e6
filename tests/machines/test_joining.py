"""Machines join, are drained and leave, and are told why when they cannot."""

import json
import os
import signal
import socket

from rigs.hosts import INTERFACE
from rigs.needs import need
from rigs.pools import PYTHON, alive, eventually, kill

OTHER_RELEASE = """
import hirsel, hirsel.model.versions
hirsel.__version__, hirsel.model.versions.PROTOCOL = "99.0", 99
"""


def test_an_invitation_serves_as_a_word_a_file_or_standard_input(lab):
    a = lab.start()
    assert len(lab.invitation.split()) == 1
    b, c, d = map(lab.machine, "bcd")
    folded = "\r\n".join(lab.invitation[at : at + 40] for at in range(0, len(lab.invitation), 40))
    (c.folder / "invitation.txt").write_text(folded + "\r\n", encoding="utf-8-sig")

    b.hirsel("join", *folded.split())
    c.hirsel("join", "invitation.txt", "--name", "gpu-3")
    d.hirsel("join", input=f"Hello,\n\nrun hirsel join {folded}\n\nThanks\n")

    nodes = {node["name"]: node for node in a.status()["nodes"]}
    assert {name: node["state"] for name, node in nodes.items()} == dict.fromkeys(
        ("a", "b", "d", "gpu-3"), "up"
    )
    assert nodes["gpu-3"]["address"] == c.host.address
    assert a.hirsel("run", "--on", "gpu-3", "hostname").stdout == "c\n"


def test_a_machine_that_cannot_join_is_told_why_and_keeps_nothing(lab):
    a, b = lab.start(), lab.machine("b")
    word = lab.invitation
    brief = a.json("invite", "--expires", "0.01s")["invitation"]
    closed_port = a.json("invite", "--address", "a:9")["invitation"]
    stranger = lab.machine("stranger")
    stranger.hirsel("up", "--listen", "7711")
    misdirected = stranger.json("invite", "--address", "a")["invitation"]

    assert "not an invitation" in b.refused("join", "hello")
    assert "no such file" in b.refused("join", "invitation.txt")
    assert "cut off" in b.refused("join", word[:-5])
    assert "expired" in b.refused("join", brief)
    assert "from b (a:9: Connection refused" in b.refused("join", closed_port, status=125)
    assert "another pool answers there" in b.refused("join", misdirected, status=125)
    assert "the name a is taken" in b.refused("join", word, "--name", "a")
    assert "this machine is that pool's controller" in a.refused("join", word)
    lab.network.partition([b.host])
    assert f"from b ({a.host.address}:7711: timed out" in b.refused("join", word, status=125)
    lab.network.heal()
    a.hirsel("invite", "--revoke")
    assert "revoked" in b.refused("join", word)

    assert list(lab.nodes()) == ["a"] and not b.host.pids() and not list(b.path.rglob("*.pem"))
    b.hirsel("join", a.json("invite")["invitation"])
    assert lab.nodes()["b"]["state"] == "up"


def test_an_invitation_that_no_other_machine_can_use_says_so(lab):
    a = lab.machine("a")
    a.hirsel("up")
    assert "--listen" in a.refused("invite")
    a.hirsel("down")
    a.hirsel("up", "--listen", "localhost:7711")

    assert "only on loopback" in a.hirsel("invite").stderr
    assert a.hirsel("invite", "--address", "tunnel:7000").stderr == ""


def test_a_release_that_cannot_work_with_the_controller_is_refused_by_name(lab, tmp_path):
    a, b = lab.start(), lab.machine("b")
    (tmp_path / "release").mkdir()
    (tmp_path / "release/sitecustomize.py").write_text(OTHER_RELEASE)
    other = {"PYTHONPATH": str(tmp_path / "release")}

    at_first = b.refused("join", lab.invitation, env=other)
    b.hirsel("join", lab.invitation)
    b.hirsel("down")
    after_upgrade = b.refused("up", env=other)

    for message in (at_first, after_upgrade):
        assert "node b runs Hirsel 99.0" in message
        assert f"the controller runs Hirsel {a.status()['controller']['version']}" in message


def test_nodes_differ_in_every_setting(lab):
    a, b, c = lab.start("--cpus", "1"), lab.machine("b"), lab.machine("c")
    config = b.folder / "node.toml"
    config.write_text(
        '[node]\nname = "big"\nlabels = { room = "b12" }\ncpus = 16\nmem = "64G"\n'
        'simulate = "a100-80gb:3"\nkeep_back = [0]\n'
    )
    b.hirsel("join", lab.invitation, "--config", config, env={"CUDA_VISIBLE_DEVICES": None})
    c.configure('[node]\nlabels = { room = "attic" }\ncpus = 3\nmem = "2G"\nmonitors = []\n')
    c.hirsel("join", lab.invitation)

    big, small = lab.nodes()["big"], lab.nodes()["c"]
    assert (big["cpus"], big["memory_bytes"], big["labels"]) == (16, 64 * 2**30, {"room": "b12"})
    assert [card["index"] for card in big["gpus"]] == [1, 2]
    assert (small["cpus"], small["memory_bytes"], small["gpus"]) == (3, 2 * 2**30, [])
    for needs, host in (
        ("--on=room=attic", "c"),
        ("--on=room=b12", "b"),
        ("--gpu=2", "b"),
        ("--cpus=8", "b"),
    ):
        assert a.hirsel("run", needs, "hostname").stdout == host + "\n"

    b.hirsel("down")
    b.hirsel("join", env={"CUDA_VISIBLE_DEVICES": None})
    again = lab.nodes()["big"]
    assert (again["id"], again["cpus"], again["state"]) == (big["id"], 16, "up")


def test_a_drained_node_finishes_its_jobs_and_a_removed_one_is_shut_out(lab, gate):
    a, b = lab.pool("ab", "--cpus", "2")
    job = a.submit("--on", "b", *gate.command)
    lab.running(job)

    assert a.json("node", "drain", "b").items() >= {"name": "b", "state": "draining", "jobs": [job]}.items()
    waiting = a.submit("--on", "b", "true")
    assert "drain" in lab.show(waiting)["reason"]
    assert f"still has ranks of 1 job ({job})" in a.refused("node", "remove", "b")
    gate.open()
    assert lab.ended(job)["state"] == "succeeded" and lab.show(waiting)["state"] == "queued"
    a.hirsel("node", "resume", "b")
    assert lab.ended(waiting)["state"] == "succeeded"

    talker = a.submit("--on", "b", "echo", "hello")
    lab.ended(talker)
    a.hirsel("node", "remove", "b")
    eventually(lambda: not b.host.pids())
    assert "node b was removed" in a.hirsel("logs", talker, status=None).stderr
    a.hirsel("down")
    a.hirsel("up", "--listen", "7711")
    for words in (["status"], ["run", "true"], ["up"], ["join", lab.invitation]):
        done = b.hirsel(*words, status=None)
        assert done.returncode and "was removed from the pool" in done.stderr, done.stderr
    assert list(lab.nodes()) == ["a"]

    b.hirsel("join", a.json("invite")["invitation"])
    assert a.hirsel("run", "--on", "b", "hostname").stdout == "b\n"


def test_every_command_works_from_a_joined_machine(lab, gate):
    a, b = lab.pool("ab", "--cpus", "2", "--simulate", "t4")

    assert b.hirsel(
        "run", "--on", "a", "sh", "-c", "cat; hostname; exit 3", input="fed\n", status=3
    ).stdout == ("fed\na\n")
    job = b.submit("--on", "a", "sh", "-c", f"echo out; {gate.shell}")
    later = b.submit("--after", job, "true")
    lab.running(job)
    b.hirsel("hold", later)
    b.hirsel("update", later, "--priority", "5")
    assert lab.show(later)["held"] and lab.show(later)["request"]["priority"] == 5
    b.hirsel("resume", later)
    assert {listed["id"] for listed in b.json("jobs")} == {job, later}
    b.hirsel("cancel", later)
    gate.open()
    b.hirsel("wait", job)
    assert b.logs(job) == b.hirsel("attach", job).stdout == "out\n"
    assert b.show(later)["state"] == "cancelled"
    b.hirsel("retry", later)
    b.hirsel("wait", "--all")
    assert lab.show(later)["state"] == "succeeded"
    assert b.status()["controller"]["host"] == "a"
    assert b.json("clear", "0", "--node", "a")["node"] == "a"
    assert json.loads(b.hirsel("doctor", "--json", status=None).stdout)
    assert b.json("node", "drain", "a")["state"] == "draining"
    assert b.json("prune", "--older-than", "0s")["pruned"] == 3
    script = "import hirsel; print(hirsel.connect().submit(['true']).wait().ranks[0]['node'])"
    assert b.execute(PYTHON, "-c", script).stdout == "b\n"
    lab.machine("c").hirsel("join", b.json("invite")["invitation"])

    b.hirsel("down")
    lab.until_nodes(a="draining", b="stopped", c="up")
    eventually(lambda: not b.host.pids())
    assert b.hirsel("run", "hostname").stdout == "c\n"
    a.hirsel("down")
    assert "cannot reach the pool's controller from b" in b.refused("run", "true", status=125)
    assert not b.host.pids() and not (b.path / "pool.db").exists()


def test_a_busy_node_goes_down_only_by_force_and_may_then_leave(lab, gate):
    a, b = lab.pool("ab", "--cpus", "1")
    a.hirsel("node", "drain", "a")
    job = a.submit(*gate.command)
    pid = lab.running(job)["ranks"][0]["pid"]
    a.hirsel("node", "resume", "a")

    assert f"still runs ranks of 1 job ({job})" in b.refused("down")
    b.hirsel("leave", "--force")

    assert not alive(pid) and lab.running(job, attempt=2)["ranks"][0]["node"] == "a"
    b.hirsel("run", "true")
    assert b.status()["controller"]["host"] == "b"


def test_a_machine_that_has_not_joined_has_no_pool_to_leave(home):
    assert home.refused("leave").endswith("so it has none to leave\n")
    home.hirsel("up")

    assert "`hirsel down` stops the pool" in home.refused("leave")
    assert home.node()["state"] == "up"


def test_hosts_that_share_a_home_do_not_collide(lab, gate):
    a = lab.start("--cpus", "1")
    b, c = lab.machine("b", shares_home_with=a), lab.machine("c", shares_home_with=a)

    assert "already runs on a" in b.refused("up")
    assert b.hirsel("run", "hostname").stdout == "a\n"
    assert "bring it down there" in b.refused("down")
    for machine in (b, c):
        machine.hirsel("join", lab.invitation, "--cpus", "1")
    job = c.submit("--each-node", "sh", "-c", f"hostname; {gate.shell}")
    ranks = lab.running(job)["ranks"]
    kill(a.controller_pid())
    b.hirsel("down", "--keep-jobs")
    a.hirsel("up")
    b.hirsel("up")
    gate.open()

    assert lab.ended(job)["state"] == "succeeded" and lab.show(job)["attempt"] == 1
    assert len({node["id"] for node in lab.nodes().values()}) == 3
    assert sorted(b.logs(job).splitlines()) == [f"[{rank['rank']}] {rank['node']}" for rank in ranks]
    b.hirsel("leave")
    lab.until_nodes(a="up", b="stopped", c="up")
    assert c.hirsel("run", "--on", "c", "hostname").stdout == "c\n"


def test_another_host_of_a_shared_home_takes_over_with_the_jobs_running(lab, gate):
    a, b = lab.pool("ab", "--cpus", "1")
    heir = lab.machine("heir", shares_home_with=a)
    kept = a.submit("--on", "b", *gate.command)
    requeued = a.submit(*gate.command)
    lab.running(kept)
    lab.running(requeued)
    a.host.kill_everything()

    assert "--take-over" in heir.refused("up")
    heir.hirsel("up", "--take-over", "--listen", "7711")
    b.hirsel("join", heir.json("invite")["invitation"])
    heir.hirsel("node", "dead", "a")
    heir.hirsel("node", "remove", "a")
    gate.open()

    b.hirsel("wait", kept, requeued)
    assert (b.show(kept)["attempt"], b.show(requeued)["attempt"]) == (1, 2)


def test_a_pool_works_over_ipv6(lab):
    a, b = lab.machine("a"), lab.machine("b")
    need(os.path.exists("/proc/net/if_inet6"), "needs IPv6")
    for number, machine in enumerate((a, b), 1):
        machine.host.ip(f"address add fd00::{number}/64 dev {INTERFACE} nodad")
    a.hirsel("up", "--listen", "[::]:7711")

    b.hirsel("join", a.json("invite")["invitation"])

    out = b.hirsel("run", "--each-node", "printenv", "MASTER_ADDR").stdout
    assert sorted(out.splitlines()) in ([f"[0] fd00::{n}", f"[1] fd00::{n}"] for n in (1, 2))


def test_a_new_invitation_tells_a_running_node_where_the_controller_has_moved(lab, gate):
    a, b = lab.pool("ab")
    job = a.submit("--on", "b", *gate.command)
    lab.running(job)
    a.hirsel("down", "--keep-jobs")
    a.hirsel("up", "--listen", "7712")

    b.hirsel("join", a.json("invite")["invitation"])

    gate.open()
    lab.until_nodes(b="up")
    assert (lab.ended(job)["state"], lab.show(job)["attempt"]) == ("succeeded", 1)


def test_as_a_service_a_node_is_ready_before_its_controller_and_waits_for_it(lab):
    a, b = lab.pool("ab")
    b.hirsel("down")
    a.hirsel("down")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(b.host.tmp / "n"))
        systemd.settimeout(60)
        service = b.start("up", "--foreground", env={"NOTIFY_SOCKET": str(b.host.tmp / "n")})
        assert systemd.recv(100) == b"READY=1"

    a.hirsel("up")

    lab.until_nodes(b="up")
    assert lab.nodes()["b"]["agent_pid"] == service.pid
    service.send_signal(signal.SIGTERM)
    assert "Traceback" not in service.communicate(timeout=60)[1] and service.returncode == 0
