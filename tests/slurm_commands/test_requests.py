"""What a script's flags become, with the pool's nodes given and no pool running."""

import json
import os
from pathlib import Path

import pytest

from hirsel.model.errors import BadRequest
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.submission import parse_submission
from hirsel.slurm_commands import connection, errors, sbatch
from hirsel.slurm_commands.errors import SlurmError

HEADERS = Path(__file__).parents[3] / "shared/data/sbatch/headers.json"
MIB = 2**20


def node(name, cpus, model=None, cards=0, **labels):
    card = {"model": model, "mig_mode": False, "for_guests": False}
    return {
        "id": name,
        "name": name,
        "cpus": cpus,
        "memory_bytes": cpus * 2**33,
        "labels": labels,
        "gpus": [card] * cards,
    }


class Line:
    """Answers as a pool with these nodes would, and keeps what is submitted, as the controller reads it."""

    def __init__(self):
        self.nodes = [node(f"a{at}", 16, "NVIDIA A100 80GB", 4, room="east") for at in (1, 2)]
        self.nodes.append(node("c1", 8, room="west"))

    def reach(self, start, before_starting=None):
        pass

    def request(self, method, path):
        return {"nodes": self.nodes, "offerings": [{"name": "small"}]}

    def submit(self, body):
        self.submitted = parse_submission(json.loads(json.dumps(body)))
        return "1", []


@pytest.fixture
def line(monkeypatch, tmp_path):
    line = Line()
    monkeypatch.setattr(connection, "line", lambda: line)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("SBATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hirsel").mkdir()
    return line


@pytest.fixture
def submit(line):
    def submit(flags="", header="", config=""):
        errors.speak_as("sbatch")
        Path("hirsel/config.toml").write_text(config)
        Path("job.sh").write_text(f"#!/bin/sh\n{header}\ntrue\n")
        assert sbatch.main([*flags.split(), "job.sh"]) == 0
        return line.submitted

    return submit


@pytest.mark.parametrize(
    ("flags", "nodes", "tasks", "cpus", "megabytes", "gpus"),
    [
        ("", 1, None, 1, 0, 0),
        ("-N2 -c3 --mem=1G", 2, None, 3, 1024, 0),
        ("-N2 -n1", 1, 1, 1, 0, 0),
        ("-n8 -c2 --mem-per-cpu=10", 1, 8, 16, 160, 0),
        ("-n20", 2, 20, 10, 0, 0),
        ("-n5 --ntasks-per-node=2 --mem=9", 3, 5, 2, 9, 0),
        ("-N1-3 -n24", 2, 24, 12, 0, 0),
        ("-n100 -O", 1, 100, 1, 0, 0),
        ("-G8", 2, None, 1, 0, 4),
        ("-n6 --gpus-per-task=1", 2, 6, 3, 0, 3),
        ("-G4 --gpus-per-node=2 --ntasks-per-gpu=2", 2, 8, 4, 0, 2),
        ("--gres=gpu:2 --cpus-per-gpu=3 --mem-per-gpu=1G", 1, None, 6, 2048, 2),
        ("--gres=gpu:0 --mincpus=3", 1, None, 3, 0, 0),
        ("-w a[1-2]", 2, None, 1, 0, 0),
        ("--exclusive --mem=0", 1, None, 16, 16 * 8192, 4),
        ("--exclusive -w c1", 1, None, 8, 0, 0),
        ("--exclusive -N3", 3, None, 8, 0, 0),
        ("-N2 --gpus-per-task=2", 2, 2, 1, 0, 2),
    ],
)
def test_what_a_job_holds_on_each_node(submit, flags, nodes, tasks, cpus, megabytes, gpus):
    job = submit(flags)
    needs = job.spec.needs
    assert (needs.ranks, job.command.batch.tasks) == (nodes, tasks)
    assert (needs.millicpus, needs.memory_bytes) == (cpus * 1000, megabytes * MIB)
    assert (needs.gpu.cards if needs.gpu else 0) == gpus


@pytest.mark.parametrize(
    ("flags", "nodes", "ranks", "cpus", "gpus"),
    [("-N2 -n3 -c2 --gpus-per-task=1", 2, 3, 2, 1), ("-n5 -G5", 2, 5, 1, 1), ("-n20 -c2", None, 20, 2, 0)],
)
def test_tasks_that_do_not_divide_among_like_nodes_are_placed_one_by_one(
    submit, flags, nodes, ranks, cpus, gpus
):
    needs = submit(flags).spec.needs
    assert (needs.nodes, needs.ranks, needs.millicpus) == (nodes, ranks, cpus * 1000)
    assert (needs.gpu.cards if needs.gpu else 0) == gpus


@pytest.mark.parametrize(
    ("gres", "field", "value", "models"),
    [
        ("gpu", "cards", 1, ()),
        ("gpu:3090:2", "cards", 2, ("3090",)),
        ("gres/gpu:A100", "cards", 1, ("a100",)),
        ("gpu:10GB", "memory_bytes", 10 * 2**30, ()),
        ("gpu:0.5", "millionths", 500_000, ()),
        ("gpu:1g.10gb:1", "profile", "1g.10gb", ()),
        ("gpu:nvidia_a100_80gb_pcie_3g.40gb", "profile", "3g.40gb", ("nvidia_a100_80gb_pcie",)),
        ("gpu:small", "offering", "small", ()),
    ],
)
def test_a_gpus_type(submit, gres, field, value, models):
    needs = submit(f"--gres={gres}").spec.needs
    assert (getattr(needs.gpu, field), needs.models) == (value, models)


SITE = '[slurm]\npartitions = { big = "room=east", one = ["c1"] }\nconstraints = { ib = "a2", any = "" }'


@pytest.mark.parametrize(
    ("flags", "on"),
    [
        ("-p big", "room=east"),
        ("-p other", ""),
        ("-p big,other", ""),
        ("-p big,one", "a1 a2 c1"),
        ("-p big -C ib", "a2"),
        ("-C any", ""),
        ("-C a100", "a1 a2"),
        ("-C west|(a100&ib)", "a2 c1"),
        ("-C h100|west", "c1"),
        ("-p big -w a1", "a1"),
    ],
)
def test_partitions_and_constraints_choose_nodes(submit, flags, on):
    assert submit(flags, config=SITE).spec.needs.on == tuple(on.split())


def test_variables_beat_directives_and_flags_beat_both(submit, monkeypatch):
    header = "#SBATCH -J first -t 1 -A lab --no-requeue\n#SBATCH --job-n='a b'#c"
    assert submit(header=header).spec.name == "a b"
    monkeypatch.setenv("SBATCH_TIMELIMIT", "2")
    monkeypatch.setenv("SBATCH_ACCOUNT", "mine")
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "5")
    spec = submit("-A yours --requeue --mem=7", header).spec
    assert (spec.time_limit, spec.annotations["slurm.account"], spec.requeue) == (120, "yours", True)
    assert spec.needs.memory_bytes == 7 * MIB


@pytest.mark.parametrize(
    ("text", "indices", "at_once", "step"),
    [
        ("[1-3]", [1, 2, 3], None, 1),
        ("[1-3]%2", [1, 2, 3], 2, 1),
        ("[1-5:2%2]", [1, 3, 5], 2, 2),
        ("[1,3,5]", [1, 3, 5], None, 1),
        ("1-2%10,9,", [1, 2, 9], 10, 1),
        ("1-2%0", [1, 2], None, 1),
        ("1-2%", [1, 2], None, 1),
    ],
)
def test_slurms_spellings_of_an_array(submit, text, indices, at_once, step):
    job = submit(f"-a {text}")
    assert ([n for run in job.spec.array for n in range(*run)], job.spec.max_parallel) == (indices, at_once)
    assert job.command.batch.variables[b"SLURM_ARRAY_TASK_STEP"] == b"%d" % step


def test_a_time_to_begin_that_is_past_is_no_wait(submit):
    assert submit("--begin=2020-01-01").spec.begin is None


def test_pbs_lines(submit):
    header = "#PBS -N old -l nodes=2:ppn=3,walltime=1:30:00 -j oe\n#SBATCH -J new"
    job = submit(header=header)
    assert (job.spec.name, job.spec.needs.ranks, job.command.batch.tasks) == ("new", 2, 6)
    assert (job.spec.time_limit, submit("--ignore-pbs", header).spec.time_limit) == (5400, None)


def test_signals(submit):
    job = submit("--signal=B:USR2@30")
    assert (job.spec.signal, job.command.batch.signal_steps) == ((12, 30), False)
    job = submit("--signal=10 -t5")
    assert (job.spec.signal, job.command.batch.signal_steps) == ((10, 60), True)


def test_mail_and_the_defaults_that_apply(submit, capsys):
    flags = "--mail-type=begin --mail-type=FAIL --mail-user=a&b@example.org"
    job = submit(flags, config='[slurm]\nmail = "mailto://host?to={address}"')
    assert (job.command.notify, job.spec.notify_on) == (
        ("mailto://host?to=a%26b@example.org",),
        ("start", "fail"),
    )
    assert not capsys.readouterr().err
    defaults = '[job]\nnotify = "json://host"\ngpu = 2\nranks = 4\ntime = "1h"'
    job = submit("--mail-type=END", config=defaults)
    assert (job.command.notify, job.spec.notify_on, job.spec.time_limit) == (("json://host",), ("end",), 3600)
    assert (job.spec.needs.gpu, job.spec.needs.ranks) == (None, 1)
    assert submit("--mail-type=NONE", config=defaults).command.notify == ()


@pytest.mark.parametrize(
    "flag", ["--hint=nomultithread", "--tmp=1G", "--mail-type=ALL", "--exclude=gone", "--cpus-per-gpu=2"]
)
def test_a_harmless_flag_gets_one_note(submit, capsys, flag):
    submit(flag, f"#SBATCH {flag}")
    (note,) = capsys.readouterr().err.splitlines()
    assert note.startswith(f"sbatch: {flag.partition('=')[0]}")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--deadline=now+1hour", "--deadline"),
        ("--container-image=x", "--container-image"),
        ("-L matlab", "--licenses"),
        ("-m arbitrary", "--distribution"),
        ("--gres=gpu:1,nic:1", "'nic'"),
        ("--gres=gpu:a100:1 -G t4:1", "several types"),
        ("-C knl", "--constraint=knl"),
        ("-C a100&&west", "Invalid feature"),
        ("-C a100&west", "no node meets"),
        ("-N3 -w a1", "--nodelist"),
        ("-w gone", "no node gone"),
        ("-N1 -n8 --ntasks-per-node=2", "contradict"),
        ("-G1 --gres=gpu:2", "--gpus"),
        ("-n1 --gpus-per-task=1 -G2", "--ntasks"),
        ("-m nope", "--distribution"),
        ("-a 1-3%x", "array"),
        ("-d singleton?afterok:2", "--dependency"),
        ("-d afterok:1:", "dependency problem"),
        ("-a 10000000", "array"),
        ("-N1 : -N2", "heterogeneous"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(submit, flags, named):
    with pytest.raises(SlurmError, match=named):
        submit(flags)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"#!/bin/sh\r\ntrue\r\n", "DOS line breaks"),
        (b"#!/bin/sh\n\0", "NULL"),
        (b"#!/bin/sh\n#SBATCH -J 'a\n", "line 2: Unmatched"),
        (b"#!/bin/sh\n" + b"#" * 4 * MIB, "limit of 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_script_is_refused_with_the_cause(line, data, cause):
    Path("job.sh").write_bytes(data)
    with pytest.raises(SlurmError, match=cause):
        sbatch.main(["job.sh"])


def test_a_script_keeps_bytes_that_are_not_utf8(line):
    Path("job.sh").write_bytes(data := b"#!/bin/sh\n#SBATCH -o caf\xe9\necho \xff\n")
    sbatch.main(["job.sh"])
    assert (line.submitted.command.batch.script, line.submitted.command.batch.output) == (data, b"caf\xe9")


@pytest.mark.parametrize("table", ["partition = 1", "partitions = 1", "constraints = { a = 1 }", "mail = 1"])
def test_a_wrong_config_names_its_key(submit, table):
    with pytest.raises(BadRequest, match=rf"\[slurm\] .*{table.split()[0]}"):
        submit(config=f"[slurm]\n{table}")


def test_real_headers_mean_what_they_meant_to_slurm(line, submit):
    if not HEADERS.exists():
        pytest.skip("needs ../shared/data/sbatch")
    line.nodes = [node(f"node{at}", 128, "NVIDIA A40", 8) for at in range(10)]
    for header in json.loads(HEADERS.read_text()):
        job = submit(
            header="\n".join(header["directives"]), config='[slurm.constraints]\n"GPU_SKU:H100_SXM5" = ""'
        )
        spec, asked = job.spec, job.command.batch.variables
        found = {
            "nodes": spec.needs.ranks,
            "tasks": job.command.batch.tasks,
            "gpus_total": spec.needs.ranks * (spec.needs.gpu.cards if spec.needs.gpu else 0),
            "cpus_per_task": int(asked.get(b"SLURM_CPUS_PER_TASK", 0)),
            "time_limit_s": spec.time_limit or 0,
            "array_tasks": array_indices.count(spec.array or []),
        }
        expected = {key: value for key, value in header["expect"].items() if value is not None}
        assert {key: found[key] for key in expected} == expected, header["directives"]
