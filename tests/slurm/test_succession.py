"""One queue, worked through by one allocation after another."""

from rigs.pools import eventually

SAVER = """
[ -e saved.$HIRSEL_JOB_ID ] && exec echo "resumed on $HIRSEL_NODE"
trap 'echo saving; touch saved.$HIRSEL_JOB_ID; exit 0' TERM
echo "began on $HIRSEL_NODE"
sleep 600 & wait
"""


def test_work_is_stopped_in_time_and_the_next_allocation_carries_on(cluster):
    home = cluster.home
    home.hirsel("up", "--slurm")
    unlimited = home.submit("--grace", "20s", "sh", "-c", SAVER)
    preemptible = home.submit("--grace", "20s", "--time", "2h", "--preemptible", "sh", "-c", SAVER)
    long = home.submit("--time", "2h", "hostname")
    assert "no allocation is running" in home.show(long)["reason"]

    first = cluster.finish(cluster.sbatch("hirsel up --until-idle", "--exclusive", "-t1", nodes="small"))

    assert "still queued for the next `hirsel up`: 3 jobs" in first
    assert "time limit of 2h passes the allocation's end" in first
    assert [home.show(job)["attempt"] for job in (unlimited, preemptible, long)] == [1, 1, 0]
    assert home.logs(unlimited) == "began on small\nsaving\n"
    assert "no allocation is running" in home.refused("invite")
    between = home.submit("hostname")

    second = cluster.finish(cluster.sbatch("hirsel up --until-idle", "--exclusive", nodes="spare"))

    assert "no job remains" in second
    home.hirsel("wait", unlimited, preemptible, long, between)
    assert home.logs(preemptible) == "began on small\nsaving\nresumed on spare\n"
    assert home.logs(long) == home.logs(between) == "spare\n"


def test_a_cancelled_allocation_loses_no_job(cluster):
    home = cluster.home
    allocation, _ = cluster.pool("--exclusive")
    job = home.submit("--on", "large", "sh", "-c", SAVER)
    eventually(lambda: "began" in home.logs(job))
    waiter = home.start("wait", job)

    cluster.slurm.run("scancel", allocation)
    cluster.finish(allocation, "CANCELLED")

    assert home.show(job)["state"] == "queued"
    (home.folder / f"saved.{job}").touch()
    cluster.finish(cluster.sbatch("hirsel up --until-idle", "--exclusive", nodes="large"))
    assert home.logs(job).endswith("resumed on large\n")
    said = waiter.communicate(timeout=60)
    assert waiter.returncode == 0, said


def test_a_home_has_one_allocation_at_a_time(cluster):
    first, gate = cluster.pool("--exclusive", nodes="small")

    second = cluster.sbatch("hirsel up", nodes="spare")

    assert cluster.slurm.until_over(second) == "FAILED"
    assert f"in allocation {first}" in cluster.output(second)
    gate.open()
    cluster.finish(first)
    assert "only inside an allocation" in cluster.home.refused("up", status=None)
