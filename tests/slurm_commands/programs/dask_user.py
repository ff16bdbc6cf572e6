"""Starts Dask workers with dask-jobqueue, and prints the Slurm job of each."""

import os

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    local = {"host": "127.0.0.1", "dashboard_address": None}
    worker = {"nanny": False, "worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard"]}
    with (
        SLURMCluster(
            cores=1, memory="1GB", queue="dev", log_directory="logs", scheduler_options=local, **worker
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=1)
        print(
            client.submit(os.getenv, "SLURM_JOB_ID").result(),
            *(job.job_id for job in cluster.workers.values()),
        )
