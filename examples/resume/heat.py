"""The heat equation on a plate, in strips of rows. It can be killed, and goes on at any rank count.

    mpirun -n 3 python -m mpi4py examples/resume/heat.py --checkpoints /tmp/heat

Each cell's arithmetic is the same however the plate is cut, so only the final sum's rounding changes.
"""

import argparse

import numpy as np
from mpi4py import MPI

from hirsel.checkpoint import Checkpointer, Sharded


def main() -> None:
    parser = argparse.ArgumentParser(description="An MPI solver that resumes at any rank count.")
    parser.add_argument("--size", type=int, default=256, help="cells along each side")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--every", type=int, default=1000, help="steps between checkpoints")
    parser.add_argument("--checkpoints", help="the folder; in a pool, the job's own by default")
    args = parser.parse_args()

    comm, size = MPI.COMM_WORLD, args.size
    rank, ranks = comm.Get_rank(), comm.Get_size()
    if size < ranks:
        parser.error(f"--size {size} leaves some of the {ranks} ranks without a row")
    first, end = size * rank // ranks, size * (rank + 1) // ranks
    above = rank - 1 if rank > 0 else MPI.PROC_NULL
    below = rank + 1 if rank < ranks - 1 else MPI.PROC_NULL

    strip = np.zeros((end - first + 2, size + 2))  # with a halo, which is not saved
    strip[1:-1, 0] = np.sin(np.pi * (np.arange(first, end) + 0.5) / size)  # the left edge is kept hot
    cells = strip[1:-1, 1:-1]
    # Every rank draws the same sparks, so the checkpoint keeps this generator alike on all of them.
    sparks = np.random.default_rng(0)

    state = {"temperature": Sharded(cells, global_shape=(size, size), offset=(first, 0)), "sparks": sparks}
    with Checkpointer(state, args.checkpoints, every=args.every) as checkpoints:
        if (resumed := checkpoints.maybe_resume()) and rank == 0:
            print(f"resumed from step {resumed.step}, which {resumed.ranks} ranks saved", flush=True)
        for _ in checkpoints.steps(args.steps):
            row, column = sparks.integers(size, size=2)
            if first <= row < end:
                cells[row - first, column] += 1
            comm.Sendrecv(strip[1], above, recvbuf=strip[-1], source=below)
            comm.Sendrecv(strip[-2], below, recvbuf=strip[0], source=above)
            neighbours = strip[:-2, 1:-1] + strip[2:, 1:-1] + strip[1:-1, :-2] + strip[1:-1, 2:]
            cells += 0.2 * (neighbours - 4 * cells)

    squares = comm.reduce(float(np.square(cells).sum()))
    if rank == 0:
        print(f"step {args.steps} on {ranks} ranks: norm {np.sqrt(squares):.12f}")


if __name__ == "__main__":
    main()
