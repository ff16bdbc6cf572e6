"""Queueing jobs, and following and controlling them."""

import json

from rigs.pools import eventually

SHOWN = {"id", "name", "user", "state", "exit_code", "reason", "attempt"}
SHOWN |= {"submitted_at", "started_at", "ended_at", "ranks"}


def test_submit_prints_the_id_alone_and_show_has_the_promised_fields(home, gate):
    done = home.hirsel("submit", "--name", "first", *gate.command)
    assert (done.stdout, done.stderr) == ("1\n", "")
    running = home.until("1", "running")
    assert running.keys() >= SHOWN and running["ranks"][0].keys() >= {"rank", "node", "pid", "gpus"}
    assert [job["name"] for job in home.json("jobs")] == ["first"]

    gate.open()
    ended = home.ended("1")

    assert (ended["state"], ended["exit_code"], ended["reason"]) == ("succeeded", 0, None)
    assert ended["submitted_at"] <= ended["started_at"] <= ended["ended_at"]
    assert home.json("jobs") == [] and home.json("jobs", "--all") == [ended]


def test_seven_failures_in_a_sweep_of_500_are_found_and_run_again(home):
    script = "echo {index} >> ran; [ -e mended ] || [ $(({index} % 70)) != 69 ] || { echo bad >&2; exit 3; }"
    job = home.submit("--array", "0-499", "sh", "-c", script)

    complaint = home.refused("wait", job, status=1)

    assert "7 of 500 tasks failed" in complaint and "hirsel retry 1 --failed" in complaint
    assert home.json("jobs", "--all")[0]["tasks"] == {"succeeded": 493, "failed": 7}
    failed = home.json("jobs", job, "--failed")
    assert [task["id"] for task in failed] == [f"1.{index}" for index in range(69, 500, 70)]
    assert failed[0]["last_lines"] == "bad\n" == home.hirsel("logs", "1.69").stderr.splitlines(True)[-1]

    (home.folder / "mended").touch()
    home.hirsel("retry", job, "--failed")
    home.hirsel("wait", job)

    ran = sorted(map(int, (home.folder / "ran").read_text().split()))
    assert ran == sorted([*range(500), *range(69, 500, 70)])


def test_each_line_passes_each_line_as_one_word(home):
    lines = ["plain", "two words", "$(touch owned); {index}", "naïve"]
    (home.folder / "list").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode() + b"\r\n\r\n")

    done = home.hirsel("run", "--each-line", "list", "printf", r"%s|%s\n", "{index}", "{line}")

    assert done.stdout.splitlines() == [f"{index}|{line}" for index, line in enumerate(lines)]
    assert home.show("1.1")["line"] == "two words"


def test_an_array_of_a_million_is_accepted_listed_and_cancelled(home, gate):
    job = home.submit("--array", "1-1000000%2", "--cpus", "0.1", *gate.command)
    eventually(lambda: home.show(job)["tasks"] == {"queued": 999_998, "running": 2})
    home.hirsel("cancel", f"{job}.500000")
    assert home.show(f"{job}.500000")["state"] == "cancelled"

    home.hirsel("cancel", job)

    assert home.ended(job)["tasks"] == {"cancelled": 1_000_000}
    assert home.logs(job) == ""


def test_long_listings_come_whole(home, gate):
    job = home.submit("--after", home.submit(*gate.command), "--array", "0-2499", "true")
    home.hirsel("cancel", f"{job}.1000")

    tasks = home.json("jobs", job)

    assert [task["index"] for task in tasks] == list(range(2500))
    assert [task["id"] for task in home.json("jobs", job, "--state", "cancelled")] == ["2.1000"]
    home.hirsel("retry", f"{job}.1000")
    assert home.show(job)["tasks"] == {"queued": 2500}


def test_dependencies(home, gate):
    first = home.submit("sh", "-c", f"{gate.shell}; [ -e mended ]")
    after, anyway = home.submit("--after", first, "true"), home.submit("--after-any", first, "true")
    assert home.show(after)["reason"] == "waits for job 1 to succeed"

    gate.open()

    assert home.ended(anyway)["state"] == "succeeded"
    assert (home.show(after)["state"], home.show(after)["started_at"]) == ("cancelled", None)
    assert "retry that one first" in home.refused("retry", after)
    (home.folder / "mended").touch()
    home.hirsel("retry", first, after)
    home.hirsel("wait", after)


def test_priority_hold_and_update_set_the_order(home, gate):
    home.hirsel("up", "--cpus", "1")
    home.until(home.submit(*gate.command), "running")
    priorities = {"low": 0, "high": 5, "raised": 0, "held": 9}
    jobs = {
        name: home.submit("--priority", n, "sh", "-c", f"echo {name} >> order")
        for name, n in priorities.items()
    }
    home.hirsel("update", jobs["raised"], "--priority", "7")
    home.hirsel("hold", jobs["held"])

    gate.open()
    home.hirsel("wait", jobs["low"])
    assert "hirsel resume" in home.show(jobs["held"])["reason"]
    home.hirsel("resume", jobs["held"])
    home.hirsel("wait", "--all")

    assert (home.folder / "order").read_text().split() == ["raised", "high", "low", "held"]


def test_wait_all_counts_a_failure_that_came_before_it_once(home):
    home.until(home.submit("false"), "failed")
    home.hirsel("run", "false", status=1)

    complaint = home.refused("wait", "--all", status=1)

    assert "job 1 failed" in complaint and "job 2" not in complaint
    home.submit("true")
    home.hirsel("wait", "--all")


def test_wait_gives_up_when_told_to(home, gate):
    job = home.submit(*gate.command)

    assert "gave up" in home.refused("wait", job, "--timeout", "0.1s", status=124)
    assert "has not ended" in home.refused("retry", job)
    home.hirsel("cancel", "--all")
    assert json.loads(home.hirsel("wait", job, "--json", status=1).stdout)[0]["state"] == "cancelled"


def test_output_goes_where_the_user_says_and_can_still_be_followed(home):
    script = "echo out {index}; echo err >&2"
    home.hirsel(
        "wait",
        home.submit(
            "--array", "3", "--output", "logs/{name}-{job}.{index}", "--name", "x", "sh", "-c", script
        ),
    )
    done = home.hirsel(
        "run", "--output", "logs/x-1.3", "--error", "errors", "sh", "-c", "echo more; echo e >&2"
    )

    assert (home.folder / "logs/x-1.3").read_text() == "out 3\nerr\nmore\n"
    assert (home.folder / "errors").read_text() == "e\n"
    assert (home.logs("1.3"), done.stdout) == ("out 3\nerr\n", "more\n")


def test_logs_follow_to_the_end(home, gate):
    job = home.submit("sh", "-c", f"seq 5; {gate.shell}; echo last; exit 1")
    eventually(lambda: home.logs(job, "--tail", "2") == "4\n5\n")

    with home.start("logs", "-f", "--tail", "1", job) as logs:
        assert logs.stdout.readline() == "5\n"
        gate.open()
        assert logs.stdout.read() == "last\n"
    assert logs.returncode == 0


def test_the_config_sets_defaults_that_options_outrank(home):
    home.configure('[job]\ntime = "2h"\ncpus = 0.5\n')

    request = home.show(home.submit("--time", "5m", "true"))["request"]

    assert (request["time"], request["cpus"]) == (300, 0.5)
