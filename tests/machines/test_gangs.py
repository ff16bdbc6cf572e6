"""Jobs whose ranks are on several hosts."""

import importlib.util
import json
import re
from collections import Counter
from pathlib import Path

import pytest

from rigs.hosts import INTERFACE
from rigs.needs import need
from rigs.pools import PYTHON, eventually, kill, text_of

EXAMPLE = Path(__file__).parents[2] / "examples/ddp/train.py"

# The example, unchanged, held at its tenth step until the test lets it go on.
HELD_IN_MID_RUN = """
import itertools, os, pathlib, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook

example, gate = sys.argv[1:]
steps = itertools.count(1)

def hold(*_):
    if next(steps) == 10:
        pathlib.Path("held" + os.environ["RANK"]).write_text("held\\n")
        while not os.path.exists(gate):
            time.sleep(0.05)

register_optimizer_step_post_hook(hold)
sys.argv = [example]
runpy.run_path(example, run_name="__main__")
"""


def spread(view):
    return sorted(Counter(rank["node"] for rank in view["ranks"]).values())


def test_ranks_go_on_few_nodes_with_cards_of_their_own_and_torchruns_variables(lab):
    machines = lab.pool("abc", "--cpus", "4", "--simulate", "t4:2")
    a, addresses = machines[0], {machine.host.name: machine.host.address for machine in machines}

    def placed(*options):
        return lab.ended(a.submit(*options, "true"))

    assert spread(placed("-n", "4")) == [4]
    assert spread(placed("-n", "6")) == [3, 3]
    assert spread(placed("-n", "3", "--nodes", "3")) == spread(placed("--each-node")) == [1, 1, 1]
    assert {rank["node"] for rank in placed("-n", "2", "--on", "c")["ranks"]} == {"c"}
    a.refused("submit", "-n", "7", "--gpu", "1", "true")

    job = a.submit(
        "-n", "6", "--gpu", "0.25", PYTHON, "-c", "import json, os; print(json.dumps({**os.environ}))"
    )
    ranks = lab.ended(job)["ranks"]
    assert len({rank["gpus"][0]["card_uuid"] for rank in ranks}) == 6
    envs = [json.loads(a.logs(job, "--rank", rank)) for rank in range(6)]
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert [[int(env[name]) for name in names] for env in envs] == [
        [n, n % 2, n // 2, 6, 2] for n in range(6)
    ]
    assert [env["HIRSEL_NODE"] for env in envs] == [rank["node"] for rank in ranks]
    assert {(env["MASTER_ADDR"], env["MASTER_PORT"], env["GLOO_SOCKET_IFNAME"]) for env in envs} == {
        (addresses[ranks[0]["node"]], envs[0]["MASTER_PORT"], INTERFACE)
    }


def test_a_gang_starts_whole_and_is_neither_deadlocked_nor_starved(lab, new_gate):
    a, _ = lab.pool("ab", "--cpus", "2")
    blocker, together = new_gate(), new_gate()
    lab.running(a.submit(*blocker.command))
    gangs = [a.submit("-n", n, "sh", "-c", f"echo gang{n} >> order; {together.shell}") for n in (4, 3)]
    small = [a.submit("--cpus", "2", "sh", "-c", "echo small >> order") for _ in range(2)]
    assert [lab.show(job)["state"] for job in gangs + small] == ["queued"] * 4

    blocker.open()
    assert spread(lab.running(gangs[0])) == [2, 2]
    together.open()

    a.hirsel("wait", "--all")
    order = (a.folder / "order").read_text().split()
    assert order[:4] == ["gang4"] * 4 and Counter(order[4:]) == {"gang3": 3, "small": 2}


def test_output_is_merged_by_line_from_nodes_that_share_no_disk(lab, gate):
    a, b, c = lab.pool("abc", "--cpus", "1")
    script = (
        f"printf 'begun on '; echo >> begun; {gate.shell}; hostname; echo oops >&2; seq 200000; printf end"
    )
    run = b.start("run", "-n", "3", "sh", "-c", script)
    eventually(lambda: (b.folder / "begun").exists() and (b.folder / "begun").read_text() == "\n" * 3)
    gate.open()
    out, err = run.communicate(timeout=120)

    (job,) = a.json("jobs", "--all")
    for rank in lab.show(job["id"])["ranks"]:
        lines, front = [f"begun on {rank['node']}", *map(str, range(1, 200001)), "end"], f"[{rank['rank']}] "
        assert [line[4:] for line in out.splitlines() if line.startswith(front)] == lines
        assert c.logs(job["id"], "--rank", rank["rank"]) == "\n".join(lines)
        assert front + "oops\n" in err
    assert (a.host.run("ls", b.path), len(list(b.path.glob("hosts/b/logs/*/*.log")))) == ("", 1)

    b.hirsel("down")
    lab.until_nodes(b="stopped")
    partial = c.hirsel("logs", job["id"], status=125)
    assert "node b" in partial.stderr and partial.stdout.count("begun on") == 2


def test_the_rank_that_failed_first_is_named_and_the_others_get_their_grace(lab):
    a, _, _ = lab.pool("abc", "--cpus", "1")
    script = """
    case $HIRSEL_NODE in
    a) trap 'sleep 1; echo saved > saved; exit 1' TERM;;
    b) until [ -e a ] && [ -e c ]; do sleep 0.05; done; echo 'loss is NaN' >&2; exit 7;;
    c) trap '' TERM;;
    esac
    touch $HIRSEL_NODE
    while :; do sleep 0.05; done
    """
    done = a.hirsel("run", "--each-node", "--grace", "5s", "sh", "-c", script, status=7)

    view = lab.show(a.json("jobs", "--all")[0]["id"])
    assert {rank["node"]: rank["exit_code"] for rank in view["ranks"]} == {"a": 1, "b": 7, "c": 137}
    assert view["ranks"][view["failed_rank"]]["node"] == "b" and view["last_lines"] == "loss is NaN\n"
    assert re.search(rf"rank {view['failed_rank']} on b failed first.*\n.*loss is NaN", done.stderr, re.S)
    assert text_of(a.folder / "saved") == "saved"


def test_what_one_node_lacks_is_named_with_the_node_and_no_rank_starts(lab, tmp_path):
    a, b = lab.pool("ab")
    disk, mark = tmp_path / "disk", tmp_path / "started"
    (disk / "work").mkdir(parents=True)
    (disk / "train").write_text(f"#!/bin/sh\ntouch {mark}\n")
    (disk / "train").chmod(0o755)
    b.host.hide(disk)

    folder = a.hirsel("run", "--each-node", "touch", mark, cwd=disk / "work", status=126).stderr
    program = a.hirsel("run", "--each-node", disk / "train", status=127).stderr
    alone = a.hirsel("run", "--on", "b", "train", env={"PATH": f"{disk}:{a.env['PATH']}"}, status=127).stderr

    assert f"could not start on b: cannot enter the folder {disk}/work" in folder
    assert f"could not start on b: there is no program {disk}/train" in program
    assert "could not start on b: the program train is not on the job's PATH" in alone
    assert not mark.exists()
    assert [node["leased_cpus"] for node in lab.nodes().values()] == [0, 0]


@pytest.mark.timeout(400)
def test_ddp_over_three_hosts_finishes_after_the_controller_is_killed_in_mid_run(lab, gate):
    need(importlib.util.find_spec("torch"), "needs PyTorch")
    a, b, _ = lab.pool("abc", "--cpus", "1")
    run = b.start("run", "-n", "3", PYTHON, "-c", HELD_IN_MID_RUN, EXAMPLE, gate.path)
    eventually(lambda: run.poll() is not None or len(list(b.folder.glob("held*"))) == 3, timeout=240)
    assert run.poll() is None, run.communicate()[1]

    kill(a.controller_pid())
    a.hirsel("up")
    gate.open()
    out, err = run.communicate(timeout=120)

    assert run.returncode == 0, err
    results = re.findall(r"rank (\d) of 3 on cpu: loss (\S+) -> (\S+), weights sum to (\S+)", out)
    assert sorted(rank for rank, *_ in results) == ["0", "1", "2"]
    assert all(float(last) < float(first) / 10 for _, first, last, _ in results)
    assert len({weights for *_, weights in results}) == 1
    view = lab.show(a.json("jobs", "--all")[0]["id"])
    assert (view["attempt"], spread(view)) == (1, [1, 1, 1])
