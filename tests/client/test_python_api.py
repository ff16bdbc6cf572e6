"""`hirsel.connect()` and what it returns."""

import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import hirsel
from rigs.pools import PYTHON


@pytest.fixture
def pool(home, monkeypatch):
    monkeypatch.delenv("HIRSEL_POOL", raising=False)
    monkeypatch.chdir(home.folder)
    home.hirsel("up", "--simulate", "a100-80gb:2", "--cpus", "4")
    for name, value in home.env.items():
        monkeypatch.setenv(name, value)
    with hirsel.connect() as pool:
        yield pool


def test_the_interfaces_own_example(pool):
    job = pool.submit([PYTHON, "-c", "import os; print(os.environ['RANK'])"], gpu="10GB", ranks=2)

    result = job.wait()

    assert (result.state, result.exit_code) == ("succeeded", 0)
    assert job.logs(rank=1) == "1\n"
    assert len({rank["gpus"][0]["uuid"] for rank in result.ranks}) == 2
    assert len(pool.status()["nodes"][0]["gpus"]) == 2


def test_options_take_pythons_own_values(pool, home):
    env, added = {"ONLY": 5, "PATH": "/usr/bin:/bin", "AT": "old"}, {"AT": home.folder}
    first = pool.submit(["printenv", "ONLY", "AT"], env=env, extra_env=added, gpu=0.5, mem=2**20)
    sweep = pool.submit(
        ["echo", "{index}", 0.1, home.folder],
        array=range(0, 6, 2),
        after=first,
        time=datetime.timedelta(minutes=1),
        output=home.folder / "{index}.log",
    )
    lines = pool.submit(
        ["sh", "-c", 'echo "$0$END"', "{line}"],
        each_line=["a b", "c"],
        after_any=[first, sweep],
        extra_env=["END=!"],
    )

    assert [job.state for job in pool.wait([first, sweep, lines])] == ["succeeded"] * 3
    assert (first.logs(), lines.logs()) == (f"5\n{home.folder}\n", "a b!\nc!\n")
    assert (home.folder / "4.log").read_text() == f"4 0.1 {home.folder}\n"
    assert [task.id for task in sweep.tasks()] == ["2.0", "2.2", "2.4"]


def test_control(pool, gate):
    job = pool.submit(gate.command)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.05)
    assert job.update(priority=3).request["priority"] == 3

    job.cancel(grace=0)
    assert job.wait().state == "cancelled"
    gate.open()
    job.retry()

    assert pickle.loads(pickle.dumps(job)).wait().state == "succeeded"


def test_errors_are_exceptions_that_name_the_cause(pool):
    with pytest.raises(hirsel.BadRequest, match="did you mean gpu"):
        pool.submit(["true"], gpus=1)
    with pytest.raises(hirsel.BadRequest, match="list of words"):
        pool.submit("python train.py")
    with pytest.raises(hirsel.NotFound):
        pool.job(5).wait()
    with pytest.raises(hirsel.BadRequest, match="a list of jobs"):
        pool.wait("12")
    with pytest.raises(hirsel.BadRequest, match="not 'err'"):
        pool.job(5).logs("err")


def test_a_pool_that_a_token_names_is_the_same_one_after_pickling(home, monkeypatch):
    home.hirsel("up", "--cpus", "1", "--listen", "127.0.0.1:0")
    monkeypatch.setenv("HIRSEL_TOKEN", home.hirsel("token", "create").stdout.strip())
    monkeypatch.delenv("HIRSEL_POOL", raising=False)
    monkeypatch.setenv("HIRSEL_HOME", str(home.folder / "another"))

    with hirsel.connect(start=False) as pool, pickle.loads(pickle.dumps(pool)) as copy:
        assert copy.status()["controller"]["pid"] == pool.status()["controller"]["pid"]


def test_threads_share_one_handle(pool):
    def echo(number):
        job = pool.submit(["echo", number])
        job.wait()
        return job.logs()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, range(40))) == [f"{number}\n" for number in range(40)]


def test_connect_starts_a_pool_unless_told_not_to_and_loads_no_dask(home):
    script = (
        "import hirsel, sys; hirsel.connect(start={}).status()\n"
        "print({{'dask', 'msgspec'}} & sys.modules.keys())"
    )

    assert "no pool is running" in home.execute(PYTHON, "-c", script.format(False), status=1).stderr
    assert home.execute(PYTHON, "-c", script.format(True)).stdout == "set()\n"
