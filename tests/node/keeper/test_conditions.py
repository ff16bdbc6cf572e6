"""A job starts as it would in its submitter's shell, whatever the command that started the pool had."""

import os
import resource

import pytest

import hirsel
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.submission import parse_submission
from rigs.needs import need
from rigs.pools import eventually

REPORT = "ulimit -Sa | grep -v 'file locks\\|locked memory'; nice; grep Cpus_allowed_list /proc/self/status"
WITHOUT_PRIVILEGE = "setpriv --bounding-set=-sys_nice,-sys_resource" if os.geteuid() == 0 else ""


def in_shell(home, settings, *words):
    """`settings` are shell commands that end where the words are to be run."""
    return home.execute("bash", "-c", f'{settings} "$@"', "bash", *words).stdout


def warnings_of(home):
    return [each["text"] for each in home.json("doctor")["findings"] if each["subject"] == "limits"]


@pytest.mark.parametrize(
    "settings",
    [
        "ulimit -Sn 100 -Sc 12 -Sf 100000 -Ss 16384;",
        "ulimit -St 600;",
        "ulimit -Sv 4000000 -Sd 3000000 -Ss 1024;",
        "ulimit -Sn 64; nice -n 7",
    ],
)
def test_a_job_has_its_submitters_soft_limits_and_niceness_and_the_next_has_its_own(home, settings):
    home.hirsel("up")
    job = ("hirsel", "run", "bash", "-c", REPORT)

    assert (
        in_shell(home, settings, *job) == in_shell(home, settings, *job[2:]) != in_shell(home, "", *job[2:])
    )
    assert in_shell(home, "", *job) == in_shell(home, "", *job[2:])


@pytest.mark.parametrize("starter", [("run", "true"), ("up",)])
def test_what_the_pools_starter_had_does_not_bind_later_jobs(home, starter):
    nice = "nice -n 15" if os.geteuid() == 0 else ""
    core = min(os.sched_getaffinity(0))
    in_shell(home, f"ulimit -St 600 -Sv 4000000 -Sn 200; {nice} taskset -c {core}", "hirsel", *starter)

    assert home.hirsel("run", "bash", "-c", REPORT).stdout == in_shell(home, "", "bash", "-c", REPORT)
    with hirsel.connect(home.path) as pool:  # as a client of an earlier release submits
        bare = pool.request("POST", "/v1/jobs", {"command": ["bash", "-c", "ulimit -t; nice"], "cwd": "/"})
        pool.wait([bare["id"]])
    assert home.logs(bare["id"]) == "unlimited\n0\n"
    if starter != ("up",):
        assert home.node()["cpus"] == len(os.sched_getaffinity(0))


def test_a_pool_started_in_the_background_classes_does_not_keep_jobs_there(home):
    in_shell(home, "ionice -c 3 chrt --batch 0", "hirsel", "up")

    said = home.hirsel("run", "sh", "-c", "ionice; chrt -p $$").stdout

    assert "idle" not in said and "SCHED_OTHER" in said


def test_doctor_names_the_idle_policy_where_it_cannot_be_undone(home):
    in_shell(home, f"ulimit -e 0; chrt --idle 0 {WITHOUT_PRIVILEGE}", "hirsel", "up")

    assert any("chrt --idle" in text for text in warnings_of(home))


def test_doctor_names_what_cannot_be_undone_and_a_restart_mends_it(home, gate):
    in_shell(home, f"ulimit -t 600 -v 8000000; nice -n 15 {WITHOUT_PRIVILEGE}", "hirsel", "up")
    probe = ("run", "bash", "-c", "ulimit -t; nice")

    assert home.hirsel(*probe).stdout == "600\n15\n"
    said = "\n".join(warnings_of(home))
    assert "niceness 15" in said and "10m on CPU time" in said and "7.6 GiB on address space" in said

    home.until(job := home.submit(*gate.command), "running")
    home.hirsel("down", "--keep-jobs")
    home.hirsel("up")
    gate.open()
    home.hirsel("wait", job)
    eventually(lambda: not {*warnings_of(home)} & {*said.splitlines()})
    assert home.hirsel(*probe).stdout == "unlimited\n0\n"


def test_locked_memory_is_the_hard_limit_and_doctor_knows_when_that_is_too_little(home):
    need(resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] not in range(2**20), "needs 1 MiB of locked memory")
    (home.folder / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    home.env["HIRSEL_SYSFS"] = str(home.folder / "sys")
    settings = "ulimit -l 1024; ulimit -Sl 64;"

    assert in_shell(home, settings, "hirsel", "run", "bash", "-c", "ulimit -l") == "1024\n"
    assert any("lock only 1 MiB" in text for text in warnings_of(home))


def test_a_limit_that_would_kill_the_keeper_binds_only_the_job(home):
    home.hirsel("up")
    (keeper,) = home.processes("node.keeper")
    with hirsel.connect(home.path) as pool:
        for limits in ({"as": 1}, {"data": 1}, {"cpu": 0}, {"stack": 1}, {"nofile": 0}, {"fsize": 0}):
            body = {"command": ["sh", "-c", "echo a; while :; do :; done"], "cwd": "/", "limits": limits}
            (ended,) = pool.wait([pool.request("POST", "/v1/jobs", body | {"options": {"time": 2}})["id"]])
            assert (ended.state, ended.attempt) == ("failed", 1), limits

    assert home.hirsel("run", "echo", "on").stdout == "on\n" and home.processes("node.keeper") == [keeper]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limits": {"nofiles": 1}}, "did you mean nofile"),
        ({"limits": {"cpu": -1}}, "null or a whole number"),
        ({"limits": {"cpu": [1]}}, "null or a whole number"),
        ({"limits": []}, "limits must be a dict"),
        ({"niceness": 40}, "from -20 to 19"),
    ],
)
def test_wrong_limits_are_refused_by_name(fields, message):
    with pytest.raises(BadRequest, match=message):
        parse_submission({"command": ["true"], "cwd": "/"} | fields)
