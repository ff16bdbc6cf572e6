"""Finding, starting and stopping a private pool."""

import os
import shutil
import signal
import stat
import tempfile
from pathlib import Path

import psutil

from rigs.needs import need_root
from rigs.pools import PYTHON, alive, eventually, kill, tagged


def test_submitters_that_race_start_one_pool(home):
    racers = [home.start("submit", "true") for _ in range(6)]

    ids = sorted(racer.communicate()[0].strip() for racer in racers)

    assert ids == list("123456")
    home.hirsel("wait", "--all")
    assert [process.pid for process in home.processes("daemon")] == [home.controller_pid()]
    assert len(home.processes("node.keeper")) == 1


def test_a_private_pool_opens_no_network_socket_whatever_dask_is_told(home):
    dask = {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_SCHEDULER_ADDRESS": "tcp://127.0.0.1:1",
    }
    home.hirsel("run", "true", env=dask)

    processes = tagged(home.tag)

    assert len(processes) == 3  # daemon, keeper and probe
    assert [connection for process in processes for connection in process.net_connections("inet")] == []


def test_only_run_submit_and_up_start_a_pool(home):
    for command in ("status", "jobs", "show 1", "wait --all", "logs 1", "attach 1", "cancel 1"):
        assert "no pool is running" in home.refused(*command.split(), status=125)
    home.hirsel("down")
    assert "no pool is running" in home.hirsel("doctor").stdout
    assert not home.path.exists()


def test_the_pool_is_found_by_option_then_variable_then_home(new_home):
    first, second, third = new_home(), new_home(), new_home()
    pids = {home: home.json("up")["controller"]["pid"] for home in (first, second)}
    socket = next(second.path.glob("hosts/*/run")).resolve() / "api.sock"

    def found(*words, **env):
        return f'"pid": {pids[second]},' in first.hirsel(*words, "--json", env=env).stdout

    assert not found("status")
    assert found("status", HIRSEL_POOL=str(second.path)) and found("status", HIRSEL_POOL=str(socket))
    assert found("--pool", second.path, "status", HIRSEL_POOL=str(first.path))
    assert found("status", "--pool", socket)
    for down in (third.folder, third.folder / "missing.sock"):
        assert "no pool" in first.refused("run", "--pool", down, "true", status=125)


def test_the_default_home_is_per_host_under_the_state_folder(new_home, tmp_path):
    home = new_home(
        "user", path=tmp_path / "user/state/hirsel" / os.uname().nodename, env={"HIRSEL_HOME": None}
    )

    assert home.json("up")["controller"]["home"] == str(home.path)
    assert stat.S_IMODE(home.path.stat().st_mode) == 0o700


def test_a_home_with_a_long_path_works_and_outlives_a_cleaner_of_tmp(new_home, tmp_path, gate):
    home = new_home(path=tmp_path / ("long " * 40) / "home")
    job = home.until(home.submit(*gate.command), "running")["id"]
    link = next(home.path.glob("hosts/*/run"))

    shutil.rmtree(link.readlink())

    assert home.show(job)["state"] == "running"
    kill(home.controller_pid())
    home.hirsel("up")
    gate.open()
    assert (home.ended(job)["state"], home.show(job)["attempt"]) == ("succeeded", 1)
    folder = link.readlink()
    home.hirsel("down")
    assert not folder.exists()


def test_files_in_the_users_folder_do_not_shadow_modules(home):
    for module in ("dask", "msgspec", "socket"):
        (home.folder / f"{module}.py").write_text("raise SystemExit('shadowed')")

    assert home.hirsel("run", "echo", "fine").stdout == "fine\n"


def test_another_user_is_refused_even_if_the_socket_is_left_open(new_home):
    need_root("to act as another user")
    with tempfile.TemporaryDirectory() as folder:
        home = new_home(path=Path(folder) / "home")
        home.hirsel("up")
        socket = next(home.path.glob("hosts/*/run/api.sock"))
        ask = (
            "import os, socket, sys; os.setuid(int(sys.argv[2])); s = socket.socket(socket.AF_UNIX); "
            "s.connect(sys.argv[1]); s.send(b'GET /v1/status HTTP/1.0\\r\\n\\r\\n'); print(s.recv(99))"
        )
        assert "PermissionError" in home.execute(PYTHON, "-c", ask, socket, 65534, status=1).stderr
        for path in (socket, *socket.parents[:5]):
            path.chmod(0o777)

        assert "200 OK" in home.execute(PYTHON, "-c", ask, socket, 0).stdout
        assert "HTTP" not in home.execute(PYTHON, "-c", ask, socket, 65534, status=None).stdout
        home.hirsel("down")


def test_down_refuses_while_jobs_run_and_force_ends_them(home, gate):
    home.hirsel("up", "--cpus", "1")
    with home.start("run", *gate.command) as run:
        assert "job 1 runs" in run.stderr.readline()
        queued = home.submit("echo", "later")
        assert "--force" in home.refused("down")

        home.hirsel("down", "--force")

        assert run.wait() == 143 and "down --force" in run.stderr.read()
    eventually(lambda: not tagged(home.tag))
    home.hirsel("up")
    assert home.show("1")["state"] == "cancelled"
    assert home.hirsel("attach", queued).stdout == "later\n"


def test_down_ends_jobs_that_outlived_a_crash(home, gate):
    pid = home.until(home.submit(*gate.command), "running")["ranks"][0]["pid"]
    kill(home.controller_pid())

    home.hirsel("down", "--force")

    assert not alive(pid)
    eventually(lambda: not tagged(home.tag))


def test_options_last_through_a_crash_but_not_through_down(home):
    home.hirsel("up", "--simulate", "t4", "--cpus", "7")
    assert "already up" in home.hirsel("up", "--cpus", "7").stderr
    assert "--cpus" in home.refused("up", "--cpus", "8")

    kill(home.controller_pid())
    home.hirsel("run", "--gpu", "1", "--cpus", "7", "true")
    home.hirsel("down")

    assert "no GPU" in home.refused("run", "--gpu", "1", "true", env={"CUDA_VISIBLE_DEVICES": ""})


def test_in_the_foreground_a_signal_stops_the_pool_and_no_job(home, gate):
    with home.start("up", "--foreground") as up:
        eventually(lambda: "ready" in up.stderr.readline())
        assert home.controller_pid() == up.pid
        assert "already runs" in home.refused("up", "--foreground")
        before = home.until(home.submit(*gate.command), "running")
        up.send_signal(signal.SIGTERM)
        assert up.wait() == 0

    home.hirsel("up")

    assert home.show("1")["ranks"] == before["ranks"] and alive(before["ranks"][0]["pid"])


def test_a_pool_whose_home_is_deleted_stops(home):
    home.hirsel("up")
    daemon = home.controller_pid()

    home.delete()

    eventually(lambda: not alive(daemon) and not tagged(home.tag))
    assert not home.path.exists()


def test_the_node_offers_only_the_cpus_that_it_may_use(home):
    one = str(min(psutil.Process().cpu_affinity()))
    home.execute("taskset", "-c", one, "hirsel", "up")

    assert home.node()["cpus"] == 1


def test_a_home_that_cannot_be_made_is_named(home):
    (home.folder / "file").touch()

    message = home.refused("run", "true", env={"HIRSEL_HOME": str(home.folder / "file/home")}, status=125)

    assert "file/home" in message and "HIRSEL_HOME" in message
