"""Uses submitit as its own manual does, and prints what came back as JSON."""

import json
import os
import time
from pathlib import Path

import submitit


def place(number):
    job = submitit.JobEnvironment()
    return [number, job.job_id, job.global_rank, job.num_tasks, job.hostnames]


class Counter:
    """Waits to be interrupted, and then finishes from its checkpoint."""

    def __init__(self):
        self.steps = 0

    def __call__(self):
        if not self.steps:
            self.steps = 5
            Path("counting").touch()
            time.sleep(600)
        return [self.steps, os.environ["SLURM_RESTART_COUNT"], submitit.JobEnvironment().job_id]

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self)


def until(condition):
    while not condition():
        time.sleep(0.1)


submitit.SlurmJob.watcher._delay_s = 1
executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=30, slurm_partition="dev", slurm_array_parallelism=2, mem_gb=1)
seen = {"cluster": executor.cluster}

counter = executor.submit(Counter())
array = executor.map_array(place, range(3))
until(Path("counting").exists)
counter._interrupt(timeout=False)
seen["array"] = [job.result() for job in array]
seen["counter"], seen["counter id"] = counter.result(), counter.job_id
until(lambda: counter.get_info(mode="force")["State"] != "RUNNING")  # its log may lag behind its result
seen["counter log"] = counter.stdout()

crashed = executor.submit(os._exit, 3)  # which leaves no result, so that only sacct ends the wait
executor.update_parameters(slurm_additional_parameters={"hold": True})
held = executor.map_array(place, range(2))
seen["held"] = [job.get_info(mode="force")["State"] for job in held]
held[1].cancel()
held[1].wait()
crashed.wait()
seen["states"] = [job.state for job in (crashed, *held)]
held[0].cancel()

executor.update_parameters(slurm_additional_parameters={}, nodes=2, tasks_per_node=1)
seen["gang"] = executor.submit(place, 9).results()
print(json.dumps(seen))
