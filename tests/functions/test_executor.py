"""`pool.executor()` is held to what users of `concurrent.futures` rely on."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, CancelledError, Executor, as_completed, wait

import dask
import pytest
from jupyter_client.manager import start_new_kernel

import hirsel
from rigs.pools import PYTHON, eventually


def behind(gate):
    """A function that leaves a mark as it begins, and returns its process id once the gate is open."""
    path = gate.path

    def function():
        with open(f"{path}.began", "a") as file:
            print(os.getpid(), file=file)
        while not path.exists():
            time.sleep(0.01)
        return os.getpid()

    return function


def beginnings(gate):
    mark = gate.path.with_suffix(".began")
    return len(mark.read_text().split()) if mark.exists() else 0


class TestOneWorker:
    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls, pool):
        with pool.executor(gpu="4GB", max_workers=1, idle_timeout="1h", extra_env={"ADDED": 1}) as executor:
            yield executor
        assert pool.jobs() == []

    def test_a_lambda_runs_on_a_share_in_a_warm_worker_with_the_callers_python(self, executor):
        def look(_):
            return os.getpid(), sys.executable, os.environ["HIRSEL_GPU_MEMORY"], os.environ["ADDED"]

        ((pid, *seen),) = set(executor.map(look, range(5)))

        assert isinstance(executor, Executor) and pid != os.getpid()
        assert seen == [sys.executable, str(4 * 2**30), "1"]
        assert executor.submit(lambda: "HIRSEL_DASK_CLUSTER" in os.environ).result() is False

    def test_calls_run_in_order_and_each_once_with_arguments_that_dask_would_take(self, executor):
        given = {"key": "call-0", "priority": (len, "abc"), "fn": [1], "pure": True}
        future = executor.submit(dict, **given)
        given["fn"].append(2)

        assert future.result() == given | {"fn": [1]}
        times = list(executor.map(lambda *_: time.monotonic(), (0 for _ in range(30)), range(99)))
        times += [each.result() for each in [executor.submit(time.monotonic) for _ in range(30)]]
        assert len(set(times)) == 60 and times == sorted(times)
        assert list(executor.map(abs, [])) == []
        assert list(executor.map(abs, range(-5, 0), buffersize=2)) == [5, 4, 3, 2, 1]

    def test_whatever_goes_wrong_in_a_call_is_its_exception_and_the_worker_stays(self, executor):
        class Picky(Exception):
            def __init__(self, code, *, where):
                super().__init__(f"{code} at {where}")
                self.lock = threading.Lock()

        def fail():
            raise Picky(3, where="home")

        pid = executor.submit(os.getpid).result()

        with pytest.raises(Picky, match="3 at home") as caught:
            executor.submit(fail).result()
        assert "in fail" in str(caught.value.__cause__)
        assert executor.submit(sys.exit, 4).exception().code == 4
        for unpicklable in (executor.submit(threading.Lock), executor.submit(id, threading.Lock())):
            assert "cannot pickle" in str(unpicklable.exception())
        assert executor.submit(os.getpid).result() == pid

    def test_only_a_call_that_has_not_begun_can_be_cancelled_and_it_never_runs(self, executor, new_gate):
        held, unwanted = new_gate(), new_gate()
        first = executor.submit(behind(held))
        eventually(lambda: beginnings(held))
        second, third = executor.submit(behind(unwanted)), executor.submit(abs, -1)

        assert first.running() and not first.cancel()
        assert not second.running() and second.cancel()
        assert wait([second], timeout=60).done == {second}
        with pytest.raises(TimeoutError):
            next(executor.map(lambda _: behind(unwanted)(), range(3), timeout=0.05))
        with pytest.raises(TimeoutError):
            list(as_completed([first, third], timeout=0.05))
        held.open()
        assert set(as_completed([first, second, third])) == {first, second, third}
        assert executor.submit(abs, -2).result() == 2 and not beginnings(unwanted)
        with pytest.raises(CancelledError):
            second.result()

    def test_a_cancel_that_races_with_the_worker_is_truthful(self, executor, tmp_path):
        futures = [executor.submit((tmp_path / str(number)).touch) for number in range(200)]
        futures[0].result()
        ran = {str(number) for number, future in enumerate(futures) if number % 2 or not future.cancel()}

        assert not wait(futures, timeout=60).not_done
        assert {path.name for path in tmp_path.iterdir()} == ran

    def test_a_call_may_use_dask_and_its_caller_may_fork(self, executor):
        assert executor.submit(lambda: dask.delayed(abs)(-1).compute()).result(60) == 1

        child = multiprocessing.get_context("fork").Process(target=int, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0

    def test_a_callback_may_submit_and_asyncio_may_await(self, executor):
        chained = []
        executor.submit(abs, -1).add_done_callback(
            lambda done: chained.append(executor.submit(str, done.result()))
        )

        async def awaited():
            return await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 5)

        assert eventually(lambda: chained)[0].result() == "1" and asyncio.run(awaited()) == 32


def test_workers_come_with_calls_and_go_when_idle_and_shutdown_finishes_what_runs(pool, new_gate):
    first, second = new_gate(), new_gate()
    executor = pool.executor(gpu="4GB", max_workers=2, idle_timeout=0.5)
    futures = [executor.submit(behind(first)) for _ in range(3)]
    eventually(lambda: beginnings(first) == 2)
    assert len(pool.jobs()) == 2
    first.open()
    assert len({future.result() for future in futures}) == 2
    eventually(lambda: not pool.jobs())

    running = executor.submit(behind(second))
    eventually(lambda: beginnings(second))
    executor.shutdown(wait=False, cancel_futures=True)

    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    second.open()
    executor.shutdown()
    assert running.result(0) and not pool.jobs()


def test_a_preempted_call_is_made_again_and_is_not_blamed(pool, gate):
    with pool.executor(gpu=1, max_workers=1, preemptible=True, priority=-1) as executor:
        executor._cluster.scheduler.allowed_failures = 1
        future = executor.submit(behind(gate))
        for count in (1, 2):
            eventually(lambda count=count: beginnings(gate) == count)
            assert pool.submit(["true"], gpu=1, priority=5).wait(60).state == "succeeded"
        gate.open()

        assert future.result(60) and beginnings(gate) == 3


def test_a_call_that_kills_its_workers_fails_alone_and_the_next_worker_is_initialized(pool):
    with pool.executor(max_workers=1, initializer=os.putenv, initargs=("READY", "yes")) as executor:
        executor._cluster.scheduler.allowed_failures = 0
        fatal, next_one = executor.submit(os._exit, 9), executor.submit(subprocess.getoutput, "echo $READY")

        assert "hirsel show" in fatal.exception(60).__notes__[0] and next_one.result(60) == "yes"


def test_workers_that_can_never_start_give_an_error(pool, tmp_path):
    with pytest.raises(hirsel.BadRequest, match="100"):
        pool.executor(gpu="100GB")
    for options, said in [
        ({"gpus": 1}, "did you mean gpu"),
        ({"max_worker": 2}, "did you mean max_workers"),
        ({"idle_time": "1m"}, "did you mean idle_timeout"),
        ({"retry": 2}, "unknown option 'retry'(?!.*retries)"),
        ({"ranks": 2}, "one process"),
        ({"gpu": "auto"}, "size"),
        ({"n_workers": 2}, "max_workers"),
        ({"extra_env": {"A=B": 1}}, "variable's name"),
    ]:
        with pytest.raises(hirsel.BadRequest, match=said):
            pool.executor(**options)
    (broken := tmp_path / "python").write_text("#!/bin/sh\necho No module named hirsel >&2; exit 1\n")
    broken.chmod(0o755)

    with pool.executor(python=broken) as executor:
        with pytest.raises(BrokenExecutor, match=r"(?s)no worker could start.*No module named hirsel"):
            list(executor.map(abs, range(20), timeout=60))
        assert isinstance(executor.submit(abs, 1).exception(60), hirsel.HirselError)
    assert not pool.jobs()


SCRIPT = """
import sys, time, hirsel, beside
from dataclasses import dataclass

@dataclass
class Score:
    value: int

calls, loaded, model = [], [], None

def load(size):
    global model
    model = size * beside.FACTOR
    loaded.append(sys.argv[1])

def score(x):
    calls.append(x)
    time.sleep(0.1)
    return Score(model * len(calls) * len(loaded))

executor = hirsel.connect().executor(max_workers=1, initializer=load, initargs=[3])
assert executor.submit(lambda inner: inner(), lambda: (model, loaded)).result() == (21, ["word"])
executor.submit(score, 1)
executor.submit(score, 1).add_done_callback(lambda done: print(done.result() == Score(42)))
"""


def test_a_script_needs_no_guard_and_no_shutdown_and_prints_nothing_of_dasks(running_home, pool, tmp_path):
    (tmp_path / "beside.py").write_text("FACTOR = 7")
    (tmp_path / "script.py").write_text(SCRIPT)

    done = running_home.execute(PYTHON, tmp_path / "script.py", "word")

    assert (done.stdout, done.stderr) == ("True\n", "") and not pool.jobs()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_client_that_is_stopped_leaves_no_job_running_or_queued(running_home, pool, number):
    script = (
        "import hirsel, time\nwith hirsel.connect().executor(gpu=1) as e: list(e.map(time.sleep, [999] * 2))"
    )
    with subprocess.Popen([PYTHON, "-c", script], stderr=subprocess.DEVNULL) as client:
        eventually(lambda: sorted(job.state for job in pool.jobs()) == ["queued", "running"])
        client.send_signal(number)

    eventually(lambda: not pool.jobs())


def test_a_notebook_runs_a_lambda_and_shows_the_cluster(pool):
    cells = (
        "import hirsel; factor = 3; executor = hirsel.connect().executor(gpu='2GB', max_workers=1)",
        "assert list(executor.map(lambda x: x * factor, [1, 2])) == [3, 6]",
        "display(executor._cluster, executor._client); executor.shutdown()",
    )
    manager, kernel = start_new_kernel(extra_arguments=["--HistoryManager.enabled=False"])
    try:
        for cell in cells:
            reply = kernel.execute_interactive(cell, timeout=90, output_hook=lambda _: None)["content"]
            assert reply["status"] == "ok", reply
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert not pool.jobs()
