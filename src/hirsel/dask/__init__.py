"""This package runs Python functions on a pool, through a Dask cluster whose workers are the pool's jobs."""

from hirsel.dask.cluster import PoolCluster
from hirsel.dask.executor import PoolExecutor
from hirsel.dask.worker_jobs import WorkerStartError

__all__ = ["PoolCluster", "PoolExecutor", "WorkerStartError"]
