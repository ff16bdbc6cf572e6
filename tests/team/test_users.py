"""Real users share a pool whose agents are root."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest

from hirsel.model.routes import ROUTES, Access
from hirsel.trust.invitation import parse_token
from rigs.lab import PORT
from rigs.nvml import FakeNvml
from rigs.pools import PYTHON, alive, eventually, kill
from rigs.team import LAB_GROUP, SOCKET, UIDS

SLEEP = ("sleep", "600")
# This is `hirsel`, but it waits less long for a controller that may only be restarting.
IMPATIENT = """
from hirsel.cli.main import main
from hirsel.client import line
assert line._SUBMIT_TIMEOUT
line._SUBMIT_TIMEOUT = 1
main()
"""
CALLER = """
import http.client, json, socket, ssl, sys
where, token, calls = json.loads(sys.argv[1])
for method, path in calls:
    if where.startswith("/"):
        client = http.client.HTTPConnection("pool")
        client.sock = socket.socket(socket.AF_UNIX)
        client.sock.connect(where)
    else:
        client = http.client.HTTPSConnection(where, context=ssl._create_unverified_context())
    client.request(method, path, "", {"Authorization": f"Bearer {token}"} if token else {})
    print(client.getresponse().status)
"""


def statuses(home, where, calls, token=None):
    answers = home.execute(PYTHON, "-c", CALLER, json.dumps([where, token, calls])).stdout.split()
    return dict(zip(calls, map(int, answers), strict=True))


def test_every_route_as_the_jobs_user_as_another_and_with_no_credentials(team):
    root = team.start()
    alice, bob = team.user("alice"), team.user("bob")
    alice.hirsel("run", "true")
    served = [route for route in ROUTES if route.access is not Access.INVITED]
    routes = {(route.method, re.sub(r"\{.*?\}", "1", route.path)): route for route in served}
    assert len(routes) == len(served) > 40

    strangers = statuses(bob, f"a:{PORT}", list(routes))
    forged = statuses(bob, f"a:{PORT}", list(routes), token="hirseltoken1" + "a" * 100)
    others, owners = statuses(bob, SOCKET, list(routes)), statuses(alice, SOCKET, list(routes))

    assert set(strangers.values()) == set(forged.values()) == {401}
    for call, route in routes.items():
        assert (others[call] == 403) == (route.access is not Access.USER), call
        assert (owners[call] == 403) == (route.access is Access.ADMIN), call
        assert max(others[call], owners[call]) < 500, call
    writes = {
        x.path for x in served if (x.method, x.access) == ("POST", Access.USER) and "attempts" not in x.path
    }
    reserving = {"/v1/reservations", "/v1/reservations/{reservation}/remove"}
    uploading = {"/v1/snapshots" + step for step in ("", "/missing", "/chunks", "/abandon", "/tar")}
    assert writes - reserving - uploading == {
        "/v1/jobs",
        "/v1/rows",
        "/v1/wait",
        "/v1/tokens",
        "/v1/tokens/{token}/revoke",
    }
    harmless = [call for call in routes if call[1] != "/v1/down"]
    refused = [x for x, got in statuses(team.user("admin"), SOCKET, harmless).items() if got in (401, 403)]
    reaching_in = ("exec", "steps", "steps/start", "steps/end", "channel/read", "channel/write")
    only_the_owners = (
        "code",
        "files",
        "forward",
        "forward/connect",
        *reaching_in,
        "channel/control",
        "channel/close",
    )
    assert {path for _, path in refused} <= {f"/v1/jobs/1/{each}" for each in only_the_owners}
    assert root.node()["state"] == "up"


def test_a_rank_runs_as_its_submitter_by_name_on_any_node(team):
    team.start()
    team.join("b", users={"alice": 62001, "carol": 62002})
    alice, who = team.user("alice", on="b"), ("sh", "-c", "id -un; id -u; id -G; ls /proc/$$/fd | wc -l")

    here = alice.hirsel("run", "--on", "b", *who).stdout.split("\n")
    there = alice.hirsel("run", "--on", "a", *who, cwd="/").stdout.split("\n")

    assert here[:3] == ["alice", "62001", f"62001 {LAB_GROUP}"] and int(here[3]) <= 5
    assert there[:2] == ["alice", str(UIDS["alice"])]
    failed = team.user("bob").hirsel("run", "--on", "b", "true", status=126)
    assert "could not start on b: the user 'bob' is unknown there" in failed.stderr
    assert [job["user"] for job in alice.json("jobs", "--all")] == ["alice", "alice", "bob"]
    assert "only the pool's administrators" in alice.refused("node", "drain", "b")
    team.lab.head.hirsel("down")
    unreached = alice.execute(PYTHON, "-c", IMPATIENT, "run", "true", status=125).stderr
    assert "hirsel: cannot reach the pool's controller" in unreached and "Traceback" not in unreached
    assert "shared pool is down" in team.user("bob").refused("run", "true", status=125)


def test_others_see_the_queue_but_nothing_of_a_job_and_control_none(team):
    team.start()
    alice, bob = team.user("alice"), team.user("bob")
    script = 'mkdir -p "$HIRSEL_CHECKPOINT_DIR"; echo "$HIRSEL_CHECKPOINT_DIR"; exec sleep 600'
    job = alice.submit("sh", "-c", script, "hush", env={"SECRET": "hush"})
    failed = alice.submit("./hush")
    folder = eventually(lambda: alice.logs(job).strip())

    assert "./hush" in alice.ended(failed)["reason"] and alice.show(job)["checkpoint_dir"] == folder
    assert "hush" not in json.dumps([x | {"name": ""} for x in bob.json("jobs", "--all")])
    assert re.search(r"alice +sh +running", bob.hirsel("jobs").stdout) and bob.hirsel("show", job).stdout
    for words in (("logs", job), ("cancel", job), ("hold", job), ("submit", "--resume-from", job, "true")):
        assert f"job {job} belongs to alice" in bob.refused(*words)
    bob.execute("ls", folder, status=2)
    bob.hirsel("wait", "--all")
    team.user("admin").hirsel("cancel", job)
    assert alice.ended(job)["reason"] == "it was cancelled by admin"


def test_nothing_that_a_user_names_is_touched_as_root(team):
    root, secret = team.start(), team.folder / "secret"
    secret.write_text("root's own\n")
    secret.chmod(0o600)
    alice = team.user("alice")

    assert "Permission denied" in alice.hirsel("run", "--output", secret, "true", status=126).stderr
    own = '$(echo "$HIRSEL_CHECKPOINT_DIR" | sed s,/checkpoints/,/logs/,)/1.0.log'
    swap = (
        'echo "$log" > where; echo a line of filler; until [ -s "$log" ]; do sleep 0.05; done; '
        f'ln -sf {secret} "$log"'
    )
    for options, log in (((), own), (("--output", "mine.log"), "mine.log")):
        job = alice.submit(*options, "sh", "-c", f"log={log}; {swap}")
        alice.ended(job)
        shown = alice.hirsel("logs", job, status=None)
        assert "root's own" not in shown.stdout and "Permission denied" in shown.stderr
    alice.hirsel("run", "sh", "-c", f"log={own}; {swap}", status=None)
    logs = Path((alice.folder / "where").read_text().strip()).parent
    alice.execute("sh", "-c", f"rm -r {logs}; ln -s {team.folder} {logs}")
    root.hirsel("prune", "--older-than", "0")
    eventually(lambda: alice.execute("test", "-e", logs.with_name("2"), status=None).returncode)
    assert secret.read_text() == "root's own\n"


def test_jobs_outlive_the_agent_and_one_users_keeper_is_nobody_elses_trouble(team):
    root = team.start()
    alice, bob = team.user("alice"), team.user("bob")
    pids = [each.until(each.submit(*SLEEP), "running")["ranks"][0]["pid"] for each in (alice, bob)]
    kill(root.controller_pid())
    root.hirsel("up")
    keeper = psutil.Process(pids[1]).parent()
    assert keeper.uids() == (UIDS["bob"],) * 3 and all(map(alive, pids))

    keeper.send_signal(signal.SIGSTOP)
    alice.hirsel("run", "true")
    bob.hirsel("run", "true")
    kill(keeper.pid)

    bob.until("2", "running", attempt=2)
    assert alice.show("1")["attempt"] == 1 and alive(pids[0]) and not alive(pids[1])
    root.hirsel("down", "--force", "--grace", "0")
    eventually(lambda: not root.host.pids())


def test_a_job_stays_in_hand_though_its_account_cannot_be_looked_up(team):
    root = team.start()
    alice = team.user("alice")
    pid = alice.until(alice.submit(*SLEEP), "running")["ranks"][0]["pid"]
    root.hirsel("down", "--keep-jobs")
    passwd = team.folder / "a.passwd"
    passwd.write_text(passwd.read_text().replace("alice:", "alicia:"))

    root.hirsel("up")

    assert (root.show("1")["state"], root.show("1")["attempt"]) == ("running", 1)
    root.hirsel("cancel", "1")
    eventually(lambda: not alive(pid))


def test_one_users_log_folder_and_leaving_keeper_cost_only_that_user(team):
    team.start()
    alice, bob = team.user("alice"), team.user("bob")
    alice.hirsel("run", "true", umask=0o177)
    stubborn = alice.until(alice.submit("--grace", "2s", "sh", "-c", "trap '' TERM; sleep 600"), "running")
    psutil.Process(stubborn["ranks"][0]["pid"]).parent().terminate()
    alice.hirsel("run", "-n", "2", "true")

    alice.hirsel("run", "sh", "-c", 'cd "${HIRSEL_SAVERS_LOCK%/*}" && mkdir -p logs && chmod 0 logs')

    assert "cannot write its log" in alice.hirsel("run", "true", status=126).stderr
    bob.hirsel("run", "true")


def test_a_token_is_stored_hashed_works_from_elsewhere_and_can_be_revoked(team):
    root = team.start()
    team.machine("laptop", users={"guest": 63001})
    alice, bob = team.user("alice"), team.user("bob")
    made = alice.json("token", "create", "--name", "laptop")
    away = team.user("guest", on="laptop", env={"HIRSEL_TOKEN": made["token"]})

    assert away.hirsel("run", "id", "-un", cwd="/").stdout == "alice\n"

    stored, secret = (
        b"".join(path.read_bytes() for path in root.path.glob("pool.db*")),
        parse_token(made["token"]).secret,
    )
    assert b"laptop" in stored
    assert not any(
        each in stored for each in (made["token"].encode(), secret.encode(), bytes.fromhex(secret))
    )
    assert bob.json("token", "list") == [] and "there is no token" in bob.refused(
        "token", "revoke", made["id"]
    )
    assert "only the administrators" in bob.refused("token", "create", "--user", "alice")
    alice.hirsel("token", "revoke", made["id"])
    assert "was revoked" in away.refused("jobs")


def test_limits_and_quotas_hold_for_users_and_usage_is_told(team):
    team.start(
        "--simulate", "t4:2", config='default_time = "1h"\nmax_time = "1d"\n[quotas.default]\ngpus = 1'
    )
    alice, admin = team.user("alice"), team.user("admin")
    first, second = (alice.submit("--gpu", "1", *SLEEP) for _ in range(2))

    assert alice.until(first, "running")["request"]["time"] == 3600
    assert "would pass the quota of alice, which is 1 GPU" in alice.show(second)["reason"]
    for words in (("submit", "--time", "none", "true"), ("update", first, "--time", "2d")):
        assert "the longest time limit in this pool is 1d" in alice.refused(*words)
    admin.hirsel("update", first, "--time", "2d")
    assert "administrators" in alice.refused("quota", "set", "alice", "--gpus", "9")
    admin.hirsel("quota", "set", "alice", "--gpus", "2")
    alice.until(second, "running")
    (used,) = eventually(lambda: [each for each in alice.json("usage")["users"] if each["idle_gpu_hours"]])
    assert (used["user"], used["gpus_now"], used["quota"]["gpus"]) == ("alice", 2, 2)
    assert 0 < used["idle_gpu_hours"] <= used["gpu_hours"] < 0.1 and "alice" in alice.hirsel("usage").stdout


def test_mpi_is_off_until_it_is_allowed_and_then_each_user_has_a_dvm(team):
    root = team.start()
    team.join("b")
    alice, bob = team.user("alice"), team.user("bob")
    world = "from mpi4py import MPI; import os; print(MPI.COMM_WORLD.allreduce(os.getuid()))"
    job = ("run", "--mpi", "--nodes", "2", "--rank", "0", PYTHON, "-c", world)
    assert "allow_mpi = true" in alice.refused(*job)
    root.hirsel("down")
    root.configure("[pool]\nallow_mpi = true\n")
    root.hirsel("up")
    team.lab.until_nodes(a="up", b="up")

    sums = [int(each.hirsel(*job).stdout) for each in (alice, bob)]

    assert sums == [2 * UIDS["alice"], 2 * UIDS["bob"]]
    heads = [
        each for each in map(psutil.Process, root.host.pids()) if alive(each.pid) and each.name() == "prte"
    ]
    assert sorted(each.uids().real for each in heads) == [UIDS["alice"], UIDS["bob"]]


def test_a_pool_that_is_not_roots_serves_only_its_owner(team):
    team.machine("a")
    alice = team.user("alice", env={"HIRSEL_HOME": str(team.folder / "alice-61001/home")})

    assert "must be started by root" in alice.refused("up", "--shared")
    alice.hirsel("up")
    socket = alice.path / "hosts/a/run/api.sock"
    alice.execute("chmod", "a+rwx", alice.folder, alice.path, *socket.parents[:3], socket)
    assert "another user" in team.user("bob").refused("jobs", "--pool", socket, status=125)
    assert team.user("bob").execute(
        PYTHON, "-c", CALLER, json.dumps([str(socket), None, [["GET", "/v1/jobs"]]]), status=1
    )


def test_colleagues_private_pools_never_take_the_same_memory(team):
    nvml = FakeNvml(team.folder)
    nvml.add_card()
    for path in team.folder.rglob("*"):
        path.chmod(0o755)
    team.machine("a")
    alice, bob = (
        team.user(name, env=nvml.env | {"HIRSEL_HOME": "home", "CUDA_VISIBLE_DEVICES": None})
        for name in ("alice", "bob")
    )
    for each in (alice, bob):
        each.configure('[node]\nprobe_every = "1h"\n' if each is alice else '[node]\nprobe_every = "0.2s"\n')
        each.hirsel("up")
    theirs = bob.until(bob.submit("--gpu", "50GB", *SLEEP), "running")

    waiting = alice.submit("--gpu", "40GB", "--no-requeue", *SLEEP)  # her pool has not looked since

    eventually(
        lambda: "50 GiB of card 0 on a is leased by another pool" in (alice.show(waiting)["reason"] or "")
    )
    alice.hirsel("cancel", waiting)
    hers = alice.until(alice.submit("--gpu", "20GB", *SLEEP), "running")["ranks"][0]["pid"]
    bob.hirsel("cancel", theirs["id"])
    whole = bob.submit("--gpu", "1", "true")
    eventually(lambda: "20 GiB of card 0 on a is leased by another pool" in bob.show(whole)["reason"])
    for pid in (alice.controller_pid(), psutil.Process(hers).ppid(), hers):
        kill(pid)
    assert bob.ended(whole)["state"] == "succeeded"


SUMMING = """
import os, sys, time
from hirsel.checkpoint import Checkpointer
state = {"sum": 0}
with Checkpointer(state, every="1h") as checkpoints:
    for step in checkpoints.steps(10_000):
        state["sum"] += step
        if step == 5:
            print("under way", flush=True)
        if not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
print(state["sum"])
"""


@pytest.mark.timeout(300)
def test_a_gang_starts_within_the_grace_time_and_the_preempted_jobs_finish_right(team):
    team.start("--simulate", "a100-80gb:4", config="[quotas.alice]\ngpus = 1")
    alice, bob, hurry = team.user("alice"), team.user("bob"), team.folder / "hurry"
    jobs = [
        alice.submit("--gpu", "1", "--preemptible", "--retries", "0", PYTHON, "-c", SUMMING, hurry)
        for _ in range(4)
    ]
    for job in jobs:
        eventually(lambda job=job: "under way" in alice.logs(job))

    gang = bob.ended(bob.submit("-n", "4", "--gpu", "1", "true"))

    assert gang["state"] == "succeeded" and gang["started_at"] - gang["submitted_at"] < 60
    hurry.touch()
    for job in jobs:
        ended = alice.ended(job)
        first, second = ended["attempts"]
        assert (ended["state"], first["reason"]) == ("succeeded", f"it was preempted by job {gang['id']}")
        assert second["resumed_step"] > 5 and alice.logs(job).split()[-1] == str(sum(range(10_000)))
