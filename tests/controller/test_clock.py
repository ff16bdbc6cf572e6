"""A clock that jumps prunes nothing, charges nothing and stretches no duration."""

import asyncio
import glob
import time

import pytest

from hirsel.config.settings import PoolSettings
from hirsel.controller.controller import Controller
from hirsel.controller.retention import Pruning
from hirsel.controller.store import clock
from hirsel.controller.store.database import Database
from hirsel.controller.store.records import Store
from hirsel.controller.store.tokens import Tokens
from hirsel.controller.telemetry.node_clock import NodeClock
from hirsel.home.layout import Home
from hirsel.model.jobs.submission import parse_submission
from hirsel.model.messages import Bulletin, Ended, Started
from hirsel.model.records import Exit
from hirsel.model.steps import Step
from hirsel.scheduling.state import events
from rigs.core import gib, node
from rigs.needs import need
from rigs.pools import eventually

DAY, START = 86400, 1_800_000_000
JUMPS = pytest.mark.parametrize("jump", [400 * DAY, -400 * DAY, 40 * DAY, -7200])


class Machine:
    """A real controller and store, on a machine whose clocks the test moves."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.true, self.error, self.booted = folder, START, 0, START - 100
        monkeypatch.setattr(clock, "time", self)
        monkeypatch.setattr(clock, "boot_id", lambda: str(self.booted))
        for name in ("_elapsed", "_uptime"):
            monkeypatch.setattr(clock, name, lambda: self.true - self.booted)
        self.controller = None

    def time(self):
        return self.true + self.error

    def restart(self, down_for=0, reboot=False):
        if self.controller:
            self.controller.apply_and_commit(events.Tallied())
            self.controller.clock.store()
            self.controller.store.database.close()
        self.true += down_for
        self.booted = self.true - 1 if reboot else self.booted
        store = Store(Database(str(self.folder / "pool.db")))
        self.controller = Controller(Home(str(self.folder)), PoolSettings(), store, "n1")
        self.wait(0)

    def wait(self, seconds):
        self.controller.check_clock()
        self.true += seconds
        self.controller.check_clock()
        if not any(each.keeper for each in self.controller.view.nodes.values()):
            hello = node(cards=[gib(16)], local=True)
            hello.tickets = list(self.controller.view.tickets)
            self.controller.apply_and_commit(events.Joined(hello, 300))

    def start(self):
        job = self.controller.last_job + 1
        submission = parse_submission({"command": ["true"], "cwd": "/", "options": {"gpu": 1}})
        self.controller.apply_and_commit(events.Submitted(job, "ada", submission.spec), (job, submission))
        self._report(lambda ticket, now: Started(ticket, 0, 100, now))

    def end(self):
        """End the running job, and return how long it ran."""
        self._report(lambda ticket, now: Ended(ticket, 0, Exit(at=now, code=0)))
        job = self.controller.job(self.controller.last_job)
        return job.ended_at - job.started_at

    def _report(self, make):
        (ticket,) = self.controller.view.tickets
        self.controller.apply_and_commit(events.Reported("n1", [make(ticket, self.controller.clock.now())]))

    def charged(self):
        self.controller.apply_and_commit(events.Tallied())
        return self.controller.store.usage(0, 2**31)["ada"][0]

    async def prune(self):
        await (pruning := Pruning(self.controller)).old_jobs(None, 0)
        return pruning.count


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Run a story on a machine where one job has just ended."""

    async def run(story):
        machine = Machine(tmp_path, monkeypatch)
        machine.restart()
        machine.start()
        machine.end()
        try:
            await story(machine)
        finally:
            machine.controller.store.database.close()

    return lambda story: asyncio.run(run(story))


@JUMPS
@pytest.mark.parametrize("lasts", [60, 3600])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_jump_and_its_correction_cost_nothing(play, jump, lasts, restarts):
    async def story(machine):
        machine.start()
        for machine.error, seconds in ((jump, lasts), (0, lasts)):
            if restarts:
                machine.restart()
            machine.wait(seconds)
            assert await machine.prune() == 0
            believed = machine.time() if lasts > clock.BELIEVED_AFTER else machine.true
            assert machine.controller.clock.now() == believed
        assert machine.end() == machine.charged() == 2 * lasts
        machine.wait(29 * DAY)
        assert await machine.prune() == 0
        machine.wait(2 * DAY)
        assert await machine.prune() == 2

    play(story)


@JUMPS
def test_the_steps_of_a_running_job_keep_their_lengths_when_a_jump_is_taken(play, jump):
    async def story(machine):
        machine.start()
        controller, (ticket,) = machine.controller, machine.controller.view.tickets
        common = {"job": 2, "ticket": ticket, "name": "", "token": "", "parts": [], "started_at": START}
        controller.steps.save(Step(number=0, ended_at=START + 5, **common), Step(number=1, **common))
        machine.error = jump
        machine.wait(3600)

        ended, running = controller.steps.of_attempt(2, ticket)
        assert ended.ended_at - ended.started_at == 5
        assert (controller.clock.now() - running.started_at, running.ended_at) == (3600, None)

    play(story)


@JUMPS
def test_a_lease_stays_the_same_to_its_node_when_a_jump_is_taken(play, jump):
    async def story(machine):
        machine.controller.apply_and_commit(
            events.LeaseRequested(id=1, offering="gpu", kind="other", holder="x", new_uuid=str)
        )
        made_at = machine.controller.view.loans[1].made_at
        machine.error = jump
        machine.wait(2 * DAY)

        assert machine.controller.clock.now() == machine.time()
        assert machine.controller.view.loans[1].made_at == made_at

    play(story)


@JUMPS
def test_a_reboot_into_a_wrong_clock_costs_nothing_and_its_correction_is_taken_at_once(play, jump):
    async def story(machine):
        tokens = Tokens(machine.controller.store.database, machine.controller.clock)
        token, _ = tokens.make("ada", None, DAY, False)
        machine.start()
        machine.error = jump
        machine.restart(reboot=True)
        tokens = Tokens(machine.controller.store.database, machine.controller.clock)
        tokens.make("bob", None, DAY, False)
        machine.wait(60)
        assert await machine.prune() == 0

        machine.error = 0
        machine.wait(10)

        assert machine.controller.clock.now() == machine.true
        assert machine.end() == machine.charged() == 70 and await machine.prune() == 0
        assert [(each.user, each.expires_at) for each in tokens.of(None)] == [
            ("ada", token.expires_at),
            ("bob", token.expires_at),
        ]

    play(story)


@pytest.mark.parametrize(("reboot", "pruned"), [(False, 1), (True, 0)])
def test_time_that_the_pool_was_down_ages_jobs_only_if_the_uptime_shows_it(play, reboot, pruned):
    async def story(machine):
        machine.restart(down_for=40 * DAY, reboot=reboot)
        assert machine.controller.clock.now() == machine.true
        assert await machine.prune() == pruned
        machine.wait(31 * DAY)
        assert await machine.prune() == 1 - pruned

    play(story)


@JUMPS
def test_a_nodes_reports_keep_their_times_across_its_jump(jump):
    now = START
    offsets = NodeClock(lambda: now, local=False)

    def heard(error, report, booted_at):
        offsets.hear(Bulletin(now + error, [], booted_at and booted_at + error))
        return offsets.in_our_time(report).at

    for booted_at in (1000.0, None):  # a node of the first release does not say when it booted
        for error in (0, jump, 0):
            assert heard(error, Started(1, 0, 9, now + error - 5), booted_at) == now - 5
    assert heard(0, Started(1, 0, 9, now + jump - 5, booted_at=1000.0 + jump), 1000.0) == now - 5
    assert heard(0, Started(1, 0, 9, now + DAY), None) == now


def test_a_real_pool_under_a_clock_that_jumps_both_ways(home, gate):
    libraries = glob.glob("/usr/lib*/**/faketime/libfaketimeMT.so.1")
    need(libraries, "needs libfaketime")
    setting, began = home.folder / "faketime", time.time()

    def set_clock(offset):
        (home.folder / "next").write_text(f"{offset}\n")
        (home.folder / "next").replace(setting)

    def up():
        """Only the daemon gets the library, which breaks `time.sleep` in some releases of Python."""
        daemons.append(home.start("up", "--foreground", "--simulate", "t4", env=faked))
        eventually(lambda: home.hirsel("status", status=None).returncode == 0)

    faked = {"LD_PRELOAD": libraries[0], "FAKETIME_TIMESTAMP_FILE": str(setting), "FAKETIME_NO_CACHE": "1"}
    faked |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0"}
    daemons = []
    set_clock("+0")
    up()
    home.hirsel("run", "true")
    job = home.submit("--gpu", "1", "--time", "1h", "sh", "-c", gate.shell)
    home.until(job, "running")

    set_clock("+400d")
    eventually(lambda: home.status()["controller"]["clock_ahead"] > 399 * DAY)
    assert "clock jumped 400d" in home.hirsel("status").stdout
    assert "400d" not in home.hirsel("jobs", env=faked).stdout
    home.hirsel("down", "--keep-jobs")
    daemons[0].communicate()
    up()
    assert home.json("prune")["pruned"] == 0
    set_clock("-400d")
    gate.open()

    view = home.ended(job)
    assert view["state"] == "succeeded" and began < view["started_at"] < view["ended_at"] < time.time()
    assert 0 < home.json("usage")["users"][0]["gpu_hours"] * 3600 < time.time() - began
    assert home.show("1")["state"] == "succeeded"
    home.hirsel("down")
    assert "clock is 400d ahead of the pool" in daemons[1].communicate()[1]
