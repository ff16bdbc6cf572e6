"""The controller's disk is lost, and the pool comes back from a backup."""

import shutil
from collections import Counter

from rigs.pools import alive, eventually, kill

# Every run leaves a line, says who it is, and shows what it found in its checkpoint folder.
SCRIPT = """
me=$1${HIRSEL_ARRAY_INDEX:+.$HIRSEL_ARRAY_INDEX}
echo $me >> "$0/runs"
mkdir -p "$HIRSEL_CHECKPOINT_DIR"
echo $me $(cat "$HIRSEL_CHECKPOINT_DIR/owner" 2>/dev/null)
echo $me > "$HIRSEL_CHECKPOINT_DIR/owner"
echo $$ > "$0/pid-$me"
until [ -e "$0/go-$me" ] || [ -e "$0/go" ]; do sleep 0.2; done
echo $me >> "$0/ends"
"""


class Work:
    def __init__(self, lab, folder):
        self._lab, self._folder = lab, folder
        folder.mkdir()

    def submit(self, name, **options):
        with self._lab.api() as pool:
            command = ["sh", "-c", SCRIPT, self._folder, name]
            return pool.submit(command, cwd=self._folder, env=self._lab.head.env, **options).id

    def pid(self, name):
        path = self._folder / f"pid-{name}"
        return int(eventually(lambda: path.exists() and path.read_text()))

    def release(self, name=None):
        (self._folder / (f"go-{name}" if name else "go")).touch()

    def counted(self, file):
        return Counter((self._folder / file).read_text().split())


def test_a_controller_wiped_in_mid_sweep_is_restored_and_no_job_is_killed_repeated_or_confused(lab, tmp_path):
    a, b, c = lab.pool("abc", "--simulate", "t4", "--cpus", "4")
    work, backup = Work(lab, tmp_path / "work"), tmp_path / "pool.zip"
    sweep = work.submit("sweep", array=range(9), gpu=1)
    for index in range(3):
        work.pid(f"sweep.{index}")
    token = a.json("token", "create", "--name", "laptop")
    a.hirsel("backup", backup)

    # The backup misses two tasks that end, two that end after starting, and two whole jobs.
    homes = {lab.running(f"{sweep}.{index}")["ranks"][0]["node"]: index for index in range(3)}
    for ending, starting in ((homes["b"], 3), (3, 4), (homes["c"], 5)):
        work.release(f"sweep.{ending}")
        work.pid(f"sweep.{starting}")
    late = work.submit("late", on=["b"], cpus=3)
    brief = work.submit("brief", on=["c"])
    work.release("brief")
    lab.ended(brief)
    pids = {name: work.pid(name) for name in (f"sweep.{homes['a']}", "sweep.4", "sweep.5", "late")}
    kill(a.controller_pid())
    shutil.rmtree(a.path)
    work.release("sweep.5")  # and one ends while there is no controller
    eventually(lambda: not alive(pids["sweep.5"]))

    report = a.json("restore", backup)
    a.hirsel("up")
    lab.until_nodes(a="up", b="up", c="up")

    assert (report["nodes"], report["held"]) == (["b", "c"], [sweep])
    assert [each["id"] for each in report["tokens"]] == [token["id"]]
    assert [name for name, pid in pids.items() if not alive(pid)] == ["sweep.5"]
    assert lab.show(sweep)["tasks"] == {"succeeded": 4, "running": 2, "queued": 3}
    assert lab.show(f"{sweep}.4")["ranks"][0]["pid"] == pids["sweep.4"]
    assert "resume --restored" in lab.show(sweep)["reason"]
    assert f"does not know, of job {late} (pid {pids['late']})" in lab.nodes()["b"]["reason"]
    assert "was lost with an earlier store" in a.refused("show", brief)
    fresh, blocked = work.submit("fresh", on=["c"]), work.submit("blocked", on=["b"])
    work.pid("fresh")
    assert int(fresh) > 1_000_000 and lab.show(blocked)["state"] == "queued"
    assert len(work.counted("runs")) == 9, "a held task ran, or a job got the CPUs of the unknown one"

    assert a.json("resume", "--restored") == {"resumed": [sweep]}
    work.release()

    assert {lab.ended(job)["state"] for job in (sweep, fresh, blocked)} == {"succeeded"}
    names = [f"sweep.{index}" for index in range(9)] + ["late", "brief", "fresh", "blocked"]
    eventually(lambda: not alive(pids["late"]))  # the store does not know it, so nothing waits for it
    assert work.counted("runs") == work.counted("ends") == Counter(names)
    with lab.api() as pool:
        for index in set(range(9)) - {homes["a"]}:  # that one's log went with the disk
            assert pool.job(f"{sweep}.{index}").logs() == f"sweep.{index}\n"
        assert (pool.job(fresh).logs(), pool.job(blocked).logs()) == ("fresh\n", "blocked\n")
    owners = [path.read_text() for home in (b, c) for path in home.path.glob("checkpoints/*/owner")]
    assert sorted(owners) == ["blocked\n", "brief\n", "fresh\n", "late\n"]


def test_a_gang_is_adopted_though_the_restored_controller_restarts_between_its_nodes_reports(lab, tmp_path):
    a, b = lab.pool("ab")
    job = a.submit("--ranks", "2", "--nodes", "2", "--begin", "+1d", "true")
    a.hirsel("backup", backup := tmp_path / "pool.zip")
    a.hirsel("update", job, "--begin", "now")
    assert lab.ended(job)["state"] == "succeeded"
    b.hirsel("down")
    a.hirsel("down", "--keep-jobs")
    a.hirsel("restore", backup)
    a.hirsel("up")
    lab.until_nodes(a="up")

    a.hirsel("down", "--keep-jobs")
    a.hirsel("up")
    b.hirsel("up")
    lab.until_nodes(a="up", b="up")

    assert (lab.show(job)["state"], lab.show(job)["attempt"]) == ("succeeded", 1)


def test_nodes_follow_a_controller_to_another_machine_and_obey_the_old_one_no_more(lab, tmp_path, gate):
    a, b = lab.pool("ab")
    job = a.submit("--on", "b", *gate.command)
    pid = lab.running(job)["ranks"][0]["pid"]
    a.hirsel("backup", backup := tmp_path / "pool.zip")
    c = lab.join("c")
    unknown = lab.running(a.submit("--on", "c", *gate.command))["ranks"][0]["pid"]
    a.hirsel("down", "--keep-jobs")

    d = lab.machine("d")
    assert "run `hirsel join` on each node" in d.hirsel("restore", backup).stderr
    d.hirsel("up")
    invitation = d.hirsel("invite").stdout.strip()
    b.hirsel("join", invitation)
    eventually(lambda: d.node("b")["state"] == "up")
    c.hirsel("join", invitation)  # which the backup does not list
    eventually(lambda: "c" in [node["name"] for node in d.status()["nodes"]])

    assert d.show(job)["ranks"][0]["pid"] == pid and "does not know" in eventually(
        lambda: d.node("c")["reason"]
    )
    d.hirsel("down", "--keep-jobs")
    a.hirsel("up")
    eventually(lambda: "obeys a controller that was restored later" in b.log())
    assert lab.nodes()["b"]["state"] == "lost" and "was restored" in a.status()["paused"]
    d.hirsel("up")
    eventually(lambda: d.node("b")["state"] == d.node("c")["state"] == "up")
    assert alive(pid) and alive(unknown)

    d.hirsel("node", "end-unknown", "c")
    eventually(lambda: not alive(unknown))
    gate.open()
    assert (d.ended(job)["state"], d.show(job)["attempt"]) == ("succeeded", 1)


def test_only_an_administrator_makes_a_backup_or_resumes_what_it_holds(team):
    root, alice, admin = team.start(), team.user("alice"), team.user("admin")
    job = alice.submit("--begin", "+1d", "true")

    assert "only the pool's administrators" in alice.refused("backup", "pool.zip")
    admin.hirsel("backup", "pool.zip")
    assert "Permission denied" in alice.refused(
        "restore", admin.folder / "pool.zip", env={"HIRSEL_HOME": "h"}
    )
    assert "only root can restore" in admin.refused("restore", "pool.zip", env={"HIRSEL_HOME": "h"})
    root.hirsel("down")
    root.hirsel("restore", admin.folder / "pool.zip")
    root.hirsel("up")

    assert "only an administrator" in alice.refused("resume", job)
    assert [each["held"] for each in admin.json("resume", job)] == [False]
