"""A rank that only lost its connection to another is not the one that failed first."""

import pytest

from rigs.core import node, pool_of, submitted

CLOSED = (
    b"[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:1671."
)
RAISED = b"[rank2]: Traceback (most recent call last):\n[rank2]: KeyError: 'lr'\n"


@pytest.mark.parametrize(
    ("first", "last", "blamed"),
    [
        (CLOSED, {"code": 143, "last_lines": RAISED}, (2, 1, "raised an exception, and rank 0 then lost")),
        (CLOSED, {"code": 3, "halt": None}, (2, 3, "exited with status 3")),
        (CLOSED, {"code": 143, "last_lines": b"step 4"}, (0, 1, "exited with status 1")),
        (b"OSError: Connection reset by peer", {"code": 143, "last_lines": RAISED}, (0, 1, "exited")),
    ],
)
def test_the_blame_passes_to_a_rank_with_an_error_of_its_own(first, last, blamed):
    pool = pool_of(node())
    pool.handle(submitted(1, ranks=3, retries=0))
    pool.run(1)
    for rank, fields in enumerate(
        ({"code": 1, "last_lines": first}, {"code": 1, "last_lines": CLOSED}, last)
    ):
        pool.now += 1
        pool.end(1, rank=rank, **fields)

    attempt, (rank, code, words) = pool.task(1).attempt, blamed
    assert (attempt.failed_rank, attempt.exit_code) == (rank, code)
    assert attempt.reason.startswith(f"rank {rank} on n1 failed first: it {words}")
