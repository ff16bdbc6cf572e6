"""`hirsel up` inside one allocation of a real Slurm."""

import re
from pathlib import Path

from rigs.mpi import hosts_of_one_world
from rigs.pools import alive, eventually, kill

MIB = 2**20


def test_the_example_ensemble(cluster):
    home = cluster.home
    (home.folder / "examples").symlink_to(Path(__file__).parents[2] / "examples")

    allocation = home.execute(
        "sbatch", "--parsable", "-wsmall,large", "examples/slurm/ensemble.sbatch"
    ).stdout.strip()

    output = cluster.finish(allocation)
    results = home.folder / f"ensemble-{allocation}"
    assert "pi is 3.141592654, by 2 ranks on large, small" in output
    assert output.count("pi is 3.14159") == 6 and output.count("has no GPU") == 4
    assert (results / "sum.txt").read_text() == f"{sum(n * n for n in range(1, 101))}\n"
    logs = "".join(path.read_text() for path in results.glob("home/hosts/*/hirsel.log"))
    assert len(re.findall(r"DVM \w+ is ready", logs)) == 1
    assert not list(results.glob("home/hosts/*/dvm/*"))
    assert not [path for host in cluster.slurm.hosts.values() for path in host.tmp.iterdir()]


def test_each_agent_offers_only_what_slurm_gave_it(cluster):
    home, simulate = cluster.home, ("--simulate", "t4:2")

    def offered():
        nodes = home.status()["nodes"]
        return {n["name"]: (n["cpus"], n["memory_bytes"] // MIB, len(n["gpus"])) for n in nodes}

    allocation, gate = cluster.pool("--exclusive", "--mem-per-cpu=300", up=("--cpus", "3", "--mem", "64G"))
    assert offered() == {"small": (2, 600, 0), "large": (3, 1200, 0)}
    gate.open()
    cluster.finish(allocation)

    for gres, cards in ((["--gres=gpu:1"], 1), ([], 0)):
        allocation, gate = cluster.pool("-n1", "-c3", "--mem=700", *gres, up=simulate, nodes="large")
        assert offered() == {"large": (3, 700, cards)}
        gate.open()
        cluster.finish(allocation)


def test_jobs_inherit_no_step_variables(cluster, mpi_program):
    allocation = cluster.sbatch(
        f"hirsel run --on large env > inside\nhirsel run --mpi -n 6 {mpi_program()} > world\nhirsel down",
        "--exclusive",
    )
    cluster.finish(allocation)

    lines = (cluster.home.folder / "inside").read_text().splitlines()
    env = dict(line.split("=", 1) for line in lines if line.startswith(("SLURM", "PMI")))
    assert (env["SLURM_JOB_ID"], env["SLURMD_NODENAME"]) == (allocation, "large")
    assert not [
        name
        for name in env
        if re.search("STEP|PROCID|LOCALID|NTASKS|NPROCS|NODEID|PMI|ON_NODE|MEM|GPUS", name)
    ]
    hosts = hosts_of_one_world((cluster.home.folder / "world").read_text(), 6)
    assert sorted(hosts) == ["large"] * 4 + ["small"] * 2


def test_a_login_node_follows_the_pool_and_an_agent_comes_back(cluster, gate):
    home = cluster.home
    allocation, end = cluster.pool("--exclusive", then="true")
    assert home.status()["allocation"]["job"] == allocation
    assert home.hirsel("run", "--on", "large", "hostname").stdout == "large\n"
    job = home.submit("--each-node", *gate.command)
    home.until(job, "running")

    kill(agent := home.node("large")["agent_pid"])
    eventually(lambda: home.node("large")["agent_pid"] not in (None, agent))
    gate.open()

    view = home.ended(job)
    assert (view["state"], view["attempt"]) == ("succeeded", 1)
    controller = home.controller_pid()
    home.hirsel("down")
    eventually(lambda: not alive(controller))
    end.open()
    cluster.finish(allocation)


def test_jobs_outlive_a_killed_controller(cluster, gate):
    home = cluster.home
    allocation, end = cluster.pool("--exclusive", then="hirsel up\necho again\nhirsel up --until-idle")
    job = home.submit("--each-node", *gate.command)
    home.until(job, "running")

    kill(home.controller_pid())
    end.open()
    eventually(lambda: "again" in cluster.output(allocation))
    gate.open()

    assert "no job remains" in cluster.finish(allocation)
    view = home.show(job)
    assert (view["state"], view["attempt"]) == ("succeeded", 1)


def test_srun_as_a_launcher_keeps_to_the_leased_nodes(cluster):
    script = """
    hirsel run --launcher --each-node srun -n {ranks} hostname > each
    hirsel run --launcher -n 3 srun -n {ranks} hostname > three
    hirsel down
    """

    cluster.finish(cluster.sbatch(script, "--exclusive"))

    hosts = [sorted((cluster.home.folder / name).read_text().split()) for name in ("each", "three")]
    assert hosts == [["large", "small"], ["large"] * 3]


def test_a_script_that_forgets_down_leaves_nothing(cluster, mpi_program):
    script = f"hirsel run --mpi --each-node {mpi_program()}\nhirsel submit sleep 600"

    hosts_of_one_world(cluster.finish(cluster.sbatch(script, "--exclusive")), 2)

    assert cluster.home.show("2")["state"] == "queued"


def test_the_real_commands_are_called_though_hirsels_come_first(cluster, mpi_program):
    script = f"""
        hirsel slurm install bin; export PATH=$PWD/bin:$PATH
        hirsel run --mpi -n 6 {mpi_program()} > world
        srun -N1 -n1 --overlap printenv SLURM_CLUSTER_NAME > real
        sbatch -W -N2 -o ours --wrap 'echo $SLURM_CLUSTER_NAME $SLURM_JOB_NODELIST; hirsel jobs > listed'
        hirsel down
    """
    cluster.finish(cluster.sbatch(script, "--exclusive"))

    read = {name: (cluster.home.folder / name).read_text() for name in ("world", "real", "ours", "listed")}
    assert set(hosts_of_one_world(read["world"], 6)) == {"small", "large"}
    assert (read["real"], read["ours"]) == ("test\n", "hirsel large,small\n")
    assert "wrap" in read["listed"]
