"""These tests cover which pool the self-test uses, and what it reports on a machine with no real card."""

import json

from rigs.pools import eventually, tagged

JOB_CHECKS = {"pool", "health", "job", "gang", "cancel", "checkpoint"}


def test_with_no_gpu_the_report_has_versions_and_reasons_and_no_secret(new_machine):
    home = new_machine(config='monitors = []\n[pool]\nlisten = "127.0.0.1:1"', env={"API_KEY": "s3cret"})

    printed = home.hirsel("doctor", "--run").stdout

    rows = [line.split(maxsplit=2) for line in printed.splitlines() if line]
    assert {row[0] for row in rows} >= {"Hirsel", "Python", "Kernel", "Driver", "PyTorch"}
    assert {row[1] for row in rows if row[0] == "passed"} == JOB_CHECKS
    assert ["skipped", "overrun", "the node offers no card that CUDA can use"] in rows
    assert "The self-test passed: 6 passed, 0 failed" in printed and "s3cret" not in printed
    assert not home.path.exists()
    eventually(lambda: not tagged(home.tag), 10)


def test_a_full_pool_is_neither_waited_for_nor_preempted(new_machine, self_test, gate):
    home = new_machine()
    home.hirsel("up", "--cpus", "1", "--simulate", "t4")
    job = home.submit("--preemptible", "--priority", "-5", *gate.command)
    home.until(job, "running")

    report = self_test(home)
    named = self_test(home, "--pool", home.path, status=1)

    assert "every CPU" in report.check("pool")["text"] and report.named("passed") == JOB_CHECKS
    assert report.check("card")["text"] == "the cards are simulated"
    assert "every CPU" in named.check("job")["text"] and not named.named("failed")
    assert [(each["id"], each["attempt"]) for each in home.json("jobs", "--all")] == [(job, 1)]


def test_a_job_that_fails_shows_its_last_lines(new_machine, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'HIRSEL_JOB_ID' in os.environ:\n    os.write(2, b'no licence\\n')\n    os._exit(3)"
    )

    printed = new_machine(env={"PYTHONPATH": str(tmp_path)}).hirsel("doctor", "--run", status=1).stdout

    assert "exited with status 3\n    job 1 | no licence\n" in printed and "The self-test failed" in printed


def test_a_broken_driver_fails_although_no_card_is_offered(new_machine, self_test, nvml):
    nvml.set(init_error="LIB_RM_VERSION_MISMATCH")

    assert self_test(new_machine(env=nvml.env), status=1).named("failed") == {"health"}


def test_no_option_is_ignored(home, self_test):
    config = home.configure("[node]\ncrads = [0]")

    assert "unknown key 'crads'" in home.refused("doctor", "--run", "--config", config)
    assert "choose one" in home.refused("doctor", "--run", "--config", config, "--pool", home.folder)
    assert "no pool is running" in self_test(home, "--pool", home.folder, status=1).check("pool")["text"]


def test_a_user_of_a_shared_pool_checks_the_joined_node_that_they_are_on(team, self_test):
    root = team.start()
    member = team.join("b", "--name", "not-its-host-name")

    reports = [self_test(home) for home in (team.user("alice", on="b"), member)]

    assert [(each["node"], each.named("passed")) for each in reports] == [
        ("not-its-host-name", JOB_CHECKS)
    ] * 2
    jobs = root.json("jobs", "--all")
    assert {rank["node"] for job in jobs for rank in job["ranks"]} == {"not-its-host-name"}
    assert {job["user"] for job in jobs} == {"alice", "root"} and all(job["ended_at"] for job in jobs)


def test_up_warns_of_the_choice_of_cards(home):
    home.configure('[node]\ncards = [0, 99]\nkeep_back = ["GPU-nowhere"]')

    done = home.hirsel("up", "--json", "--simulate", "t4:2", env={"CUDA_VISIBLE_DEVICES": "0,7"})

    assert json.loads(done.stdout)["nodes"]
    assert [line for line in done.stderr.splitlines() if line.startswith("hirsel: ")] == [
        "hirsel: warning: CUDA_VISIBLE_DEVICES: '7' names no card, which ends the list",
        "hirsel: warning: [node] cards: '99' matches no card",
        "hirsel: warning: [node] keep_back: 'GPU-nowhere' matches no card",
    ]


def test_join_warns_only_of_its_own_node(new_home):
    head, member = new_home(), new_home()
    for home, index in ((head, 98), (member, 99)):
        home.configure(f"[node]\ncards = [{index}]")
    head.hirsel("up", "--simulate", "t4", "--listen", "127.0.0.1:0")

    said = member.hirsel(
        "join", head.hirsel("invite").stdout.strip(), "--name", "b", "--simulate", "t4"
    ).stderr

    assert "'99' matches no card" in said and "'98'" not in said
