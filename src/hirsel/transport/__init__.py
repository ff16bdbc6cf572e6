"""This package carries the pool's traffic: Dask comms between controller and agents, and HTTP for clients."""
