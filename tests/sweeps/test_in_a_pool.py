"""Sweeps and their results, through real pools."""

import csv
import io
import json

import pytest

import hirsel
from rigs.pools import PYTHON, eventually, kill


def report(text):
    """A line of shell that reports a JSON object with these members."""
    return 'echo "{' + text.replace('"', r"\"") + '}" >> "$HIRSEL_RESULTS"'


def values(home, job):
    return [row["values"] for row in home.json("results", job)]


def test_a_grid_shows_each_tasks_parameters_and_results_everywhere(home):
    home.hirsel("up", "--cpus", "2")
    script = "import hirsel, sys; hirsel.report(loss=float(sys.argv[1]) * {seed}); sys.exit({seed} == 2)"
    options = "--grid", "lr=0.5,1e-1", "--grid", "seed=1-2", "--name", "sweep"
    job = home.submit(*options, PYTHON, "-c", script, "{lr}")
    assert home.ended(job)["sweep"][1] == {"name": "seed", "count": 2, "values": "1-2"}

    rows = home.json("results", "sweep", "--sort", "loss")
    assert [(row["id"], row["state"], row["parameters"], row["values"]) for row in rows] == [
        (f"{job}.2", "succeeded", {"lr": "1e-1", "seed": "1"}, {"loss": 0.1}),
        (f"{job}.3", "failed", {"lr": "1e-1", "seed": "2"}, {"loss": 0.2}),
        (f"{job}.0", "succeeded", {"lr": "0.5", "seed": "1"}, {"loss": 0.5}),
        (f"{job}.1", "failed", {"lr": "0.5", "seed": "2"}, {"loss": 1.0}),
    ]
    assert all(row["run_seconds"] > 0 for row in rows)
    heading, best, *_ = home.hirsel("results", job, "--sort", "-loss").stdout.splitlines()
    assert heading.split()[:6] == ["ID", "STATE", "lr", "seed", "loss", "TIME"]
    assert best.split()[:5] == [f"{job}.1", "failed", "0.5", "2", "1"]
    table = list(csv.DictReader(io.StringIO(home.hirsel("results", job, "--csv").stdout)))
    assert [table[3][name] for name in ("id", "lr", "loss", "index")] == [f"{job}.3", "1e-1", "0.2", "3"]
    assert "lr=1e-1 seed=2" in home.hirsel("jobs", job).stdout
    shown = home.hirsel("show", f"{job}.3").stdout
    assert "sys.exit(2 == 2)' 1e-1" in shown and "seed=2" in shown and "loss=0.2" in shown
    with hirsel.connect(home.path, start=False) as pool:
        assert pool.job(job).results("loss") == rows
        assert pool.job(f"{job}.2").results() == rows[:1]
        page = pool.request("GET", f"/v1/jobs/{job}/results", {"after": 0, "limit": 2})
        assert (page["results"], page["next"], page["total"]) == ([rows[3], rows[0]], 2, 4)

    (home.folder / "runs.csv").write_text("data set;note\n../a b;x\n")
    shell = 'note=kept; echo "${note} {note} {NOTE}"; echo oops >> "$HIRSEL_RESULTS"'
    done = home.hirsel("run", "--each-row", "runs.csv", "--output", "{data set}.log", "sh", "-c", shell)
    assert "did you mean {note}?" in done.stderr
    assert (home.folder / "_._a b.log").read_text() == "kept x {NOTE}\n"
    assert "not one JSON object in UTF-8: 'oops'" in home.hirsel("results", "last").stderr


def test_the_table_has_every_task_of_a_long_sweep_and_the_lowest_ranks_values(home, gate):
    home.hirsel("up", "--cpus", "2")
    late = f"[ $RANK = 0 ] || {{ {gate.shell}; }}; "
    gang = home.submit("-n", "2", "sh", "-c", late + report('"loss": $RANK, "own$RANK": true'))
    long = home.submit("--after", gang, "--grid", "a=0-10001", "echo", "{a}")
    home.hirsel("cancel", f"{long}.5")
    wide = home.submit("--after", gang, "--grid", "a=" + "x" * 60_000, "--grid", "b=1-300", "echo", "{a}{b}")

    with hirsel.connect(home.path, start=False) as pool:
        rows = pool.job(long).results()
        assert [row["parameters"]["a"] for row in rows] == list(map(str, range(10_002)))
        assert [row["state"] for row in rows[4:7]] == ["queued", "cancelled", "queued"]
        assert pool.request("GET", f"/v1/jobs/{wide}/results")["next"] == 199  # ended by its size
        assert [row["index"] for row in pool.job(wide).results()] == list(range(300))
        pool.job(long).cancel()
        pool.job(wide).cancel()
        eventually(lambda: pool.job(gang).results()[0]["values"])
        gate.open()
        assert pool.job(gang).wait().results == {"loss": 0, "own0": True, "own1": True}


def test_results_outlast_restarts_and_retries_and_go_with_their_job(new_home, new_gate):
    home, gates = new_home(), [new_gate(), new_gate()]
    steps = [report('"step": 1, "first": 1'), gates[0].shell, report('"step": 2'), gates[1].shell]
    steps += [report('"step": 3'), "touch ended; exit 1"]
    again = "[ $HIRSEL_ATTEMPT = 1 ] || { " + report('"step": 4') + "; exit; }"
    job = home.submit("sh", "-c", "; ".join([again, *steps]))
    eventually(lambda: values(home, job) == [{"step": 1, "first": 1}])

    gates[0].open()
    eventually(lambda: values(home, job) == [{"step": 2, "first": 1}])
    kill(home.controller_pid())
    home.hirsel("up")
    eventually(lambda: values(home, job) == [{"step": 2, "first": 1}])

    kill(home.controller_pid())
    gates[1].open()
    eventually(lambda: (home.folder / "ended").exists() and not list(home.path.glob("hosts/*/progress/*")))
    home.hirsel("up")
    assert home.ended(job)["results"] == {"step": 3, "first": 1}

    home.hirsel("retry", job)
    assert home.ended(job)["results"] == {"step": 4, "first": 1}

    home.hirsel("backup", backup := home.folder / "pool.backup")
    home.hirsel("prune", job)
    assert "pruned" in home.refused("results", job, status=None)
    (elsewhere := new_home()).hirsel("restore", backup)
    elsewhere.hirsel("up")
    assert values(elsewhere, job) == [{"step": 4, "first": 1}]


def test_what_is_reported_while_a_nodes_agent_is_down_arrives_when_it_is_back(lab, new_gate):
    a, b = lab.pool("ab", "--cpus", "2")
    first, second = new_gate(), new_gate()
    steps = report('"step": 1'), first.shell, report('"step": 2'), "touch reported{ends}"
    script = "; ".join((*steps, f"[ {{ends}} = 1 ] || {{ {second.shell}; }}"))
    job = a.submit("--on", "b", "--grid", "ends=0-1", "sh", "-c", script)
    eventually(lambda: values(a, job) == [{"step": 1}] * 2)

    kill(lab.nodes()["b"]["agent_pid"])
    lab.until_nodes(b="lost")
    first.open()
    eventually(lambda: len(list(a.folder.glob("reported*"))) == 2)
    eventually(lambda: len(list(b.path.glob("hosts/*/progress/*.results"))) == 1)
    b.hirsel("join", lab.invitation)

    eventually(lambda: values(a, job) == [{"step": 2}] * 2)
    second.open()
    assert a.ended(job)["state"] == "succeeded"


def test_a_users_results_come_from_another_machine_and_are_hers_alone(team):
    root = team.start()
    team.join("b")
    alice, bob = team.user("alice"), team.user("bob")
    job = alice.submit(
        "--on", "b", "--cwd", "/", "--grid", "key=secret", "sh", "-c", report('"got": "{key}"')
    )
    alice.ended(job)

    assert values(alice, job) == values(root, job) == [{"got": "secret"}]
    assert "belongs to alice" in bob.refused("results", job, status=None)
    for words in (("show", job), ("show", f"{job}.0"), ("jobs", job)):
        assert "secret" in json.dumps(alice.json(*words))
        assert "secret" not in json.dumps(bob.json(*words)) + bob.hirsel(*words).stdout


@pytest.mark.parametrize("option", ["grid", "each_row"])
def test_a_sweep_is_no_default(home, option):
    home.configure(f'[job]\n{option} = "a=1"\n')

    assert "belongs to one job" in home.refused("submit", "true")
