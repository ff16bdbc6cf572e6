"""Estimates pi by the midpoint rule, with the intervals dealt out to MPI ranks."""

import socket
import sys

import numpy as np
from mpi4py import MPI

world, intervals = MPI.COMM_WORLD, int(sys.argv[1])
midpoints = (np.arange(world.rank, intervals, world.size) + 0.5) / intervals
pi = world.reduce(np.sum(4 / (1 + midpoints**2)) / intervals)
hosts = world.gather(socket.gethostname())
if world.rank == 0:
    print(f"pi is {pi:.9f}, by {world.size} ranks on {', '.join(sorted(set(hosts)))}")
