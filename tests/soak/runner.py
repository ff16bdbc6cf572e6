"""One soak: warm up, strike while the users work, let the pool drain, bring it down, and gather evidence."""

import contextlib
import json
import subprocess
import time
from collections import defaultdict

import psutil
from soak import remains
from soak.faults import Faults
from soak.judge import TRAINERS, Evidence, log_in, runs_in
from soak.plan import KEEPER_KILLS
from soak.record import Record
from soak.testbed import HOSTS, Testbed
from soak.workload import TRAINING_STEPS, WORK, Workload

from hirsel.model.errors import HirselError
from hirsel.model.limits import MAX_KEEPER_LOSSES
from hirsel.scheduling.lifecycle.keeper_losses import KEEPER_KILLED
from rigs.pools import PYTHON

_SAMPLE_EVERY = 5.0


class Soak:
    """`folder` must have a short path, for the sockets in it. `patience` bounds each wait for the pool."""

    def __init__(self, folder, seed, env=None, patience=240, shared=False, work=WORK):
        self._folder, self._patience = folder, patience
        self._bed, self._record = Testbed(folder, env or {}, shared), Record(folder / "record")
        self._workload = Workload(self._bed, self._record, seed, work)
        self._memory, self._sampled_at = defaultdict(list), 0.0
        self.struck, self.retried = [], []
        self._keeper_kills = []

    def run(self, faults):
        with self._bed as bed, contextlib.ExitStack() as ending:
            bed.set_up()
            ending.callback(self._keep_logs)
            ending.callback(self._workload.stop)
            self._warm_up()
            self._workload.start()
            self._strike(faults)
            self._workload.stop()
            self._until(lambda: bed.nodes_up() == len(HOSTS) and not self._workload.busy and self._drained())
            assert not self._workload.errors, self._workload.errors
            self._finish(self._retry_the_blamed)
            self._finish(self._workload.whole_cards)
            self._sample()
            account = self._account()
            left = self._once_none(lambda: remains.in_an_idle_pool(bed))
            for machine in bed.machines.values():  # the controller first, which stops the DVM
                machine.retire()
                machine.home.hirsel("down", "--force", status=None)
            lives = self._record.lives()
            for kind, found in self._once_none(lambda: remains.after_down(bed, lives)).items():
                left[kind] = left.get(kind, []) + found
            ending.callback(remains.clear_scratch, lives)
            cards = {m.cards[0].uuid: m.cards[0].total_bytes for m in bed.machines.values()}
            logs = {name: machine.log() for name, machine in bed.machines.items()}
        accepted, memory = self._workload.accepted, dict(self._memory)
        weights = {kind: self._unbroken(kind) for kind in TRAINERS & {job.kind for job in accepted.values()}}
        return Evidence(
            lives, accepted, cards, left, memory, logs=logs, restores=bed.restores, weights=weights, **account
        )

    def _unbroken(self, kind):
        command = [PYTHON, self._bed.programs / "training.py", kind, str(TRAINING_STEPS)]
        done = subprocess.run(command, cwd=self._folder, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()[-1]

    def _warm_up(self):
        """The largest sample counts, as any may find a probe only starting, or a user's keeper gone."""
        self._sample()
        self._workload.enter_each_node()
        self._workload.one_of_each()
        self._until(lambda: self._sample() or self._drained())
        self._sample()
        for sizes in self._memory.values():
            sizes[:] = [max(sizes)]

    def _strike(self, faults):
        """A fault that finds no victim waits for one, while those after it go ahead."""
        harm, coming, due, undoing = Faults(self._bed, self._record), list(faults), [], []
        struck_at = next_at = time.monotonic()
        with (self._folder / "faults.log").open("w", buffering=1) as log:
            while undoing or ((coming or due) and time.monotonic() - struck_at < self._patience):
                time.sleep(0.2)
                while coming and next_at + coming[0].gap <= time.monotonic():
                    next_at += coming[0].gap
                    due.append(coming.pop(0))
                for fault in {each.kind: each for each in reversed(due)}.values():
                    if hit := harm.strike(fault):
                        due.remove(fault)
                        self.struck.append(fault)
                        self._keeper_kills += [time.time()] * (fault.kind in KEEPER_KILLS)
                        undoing.append(((struck_at := time.monotonic()) + fault.lasts, hit[1]))
                        print(time.strftime("%T"), fault.kind, "on", hit[0], f"{fault.lasts:.1f}s", file=log)
                for entry in [entry for entry in undoing if entry[0] <= time.monotonic()]:
                    undoing.remove(entry)
                    entry[1]()
                if time.monotonic() - self._sampled_at > _SAMPLE_EVERY:
                    self._sample()

    def _sample(self):
        """The largest process of each role counts, as a shared pool has a keeper for each user."""
        self._sampled_at = time.monotonic()
        for name, machine in self._bed.machines.items():
            for role in ("daemon", "keeper", "probe"):
                with contextlib.suppress(psutil.Error):
                    if sizes := [process.memory_info().rss for process in machine.processes(role)]:
                        self._memory[f"{role} on {name}"].append(max(sizes))
        with (self._folder / "memory.log").open("a") as log:  # to be read beside faults.log
            latest = (f"{who} {sizes[-1] >> 20}" for who, sizes in self._memory.items())
            print(time.strftime("%T"), ", ".join(latest), file=log)

    def _retry_the_blamed(self):
        """The pool fails a job under which keepers keep dying. Retry it, if the soak killed that many."""
        with self._bed.api() as pool:
            for job in pool.jobs(all=True, state="failed"):
                kills = sum(job.submitted_at <= at <= job.ended_at for at in self._keeper_kills)
                if kills >= MAX_KEEPER_LOSSES and KEEPER_KILLED in (pool.job(job.id).show().reason or ""):
                    pool.job(job.id).retry(failed=True)
                    self.retried.append(job.name)

    def _finish(self, submit):
        submit()
        self._until(self._drained)

    def _drained(self):
        with contextlib.suppress(HirselError), self._bed.api() as pool:
            for name in HOSTS if self._bed.restores else ():  # a gang that lacks a rank may never end
                pool.request("POST", f"/v1/nodes/{name}/end-unknown", {})
            return not pool.jobs()
        return False

    def _until(self, check, patience=None):
        """What has not come by then is for the judge to miss."""
        deadline = time.monotonic() + (patience or self._patience)
        while not check() and time.monotonic() < deadline:
            time.sleep(0.3)

    def _once_none(self, find):
        self._until(lambda: not any(find().values()), self._patience / 6)
        return find()

    def _account(self):
        """What the pool says of the jobs."""
        with self._bed.api() as pool:
            listed = pool.jobs(all=True)
            good = [job for job in listed if job.state == "succeeded"]
            bad = [pool.job(job.id).show() for job in listed if job.state != "succeeded"]
            (self._folder / "pool.json").write_text(json.dumps({"jobs": bad, **pool.status()}, indent=1))
            floods = (job for job in good if job.name.startswith("flood-"))
            return {
                "unsuccessful": {job.name: f"{job.state}: {job.reason}" for job in bad},
                "times": {job.name: list(filter(None, (job.started_at, job.ended_at))) for job in good},
                "outputs": {job.name: runs_in(log_in(pool.job(job.id).output())) for job in floods},
            }

    def _keep_logs(self):
        for name, machine in self._bed.machines.items():
            (self._folder / f"{name}.log").write_text(machine.log())
