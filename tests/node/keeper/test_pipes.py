"""The keeper leaves most of its user's memory for pipes to that user's other programs."""

import fcntl
import os

from hirsel.node.keeper.output.pipes import Pipes
from hirsel.node.keeper.poller import Poller


def test_only_so_many_pipes_are_wide_at_once():
    pipes, ends, wide = Pipes(Poller()), [os.pipe() for _ in range(20)], 2**17
    for source, _ in ends:
        pipes.widen(source, wide)

    assert [fcntl.fcntl(source, fcntl.F_GETPIPE_SZ) == wide for source, _ in ends] == [True] * 16 + [
        False
    ] * 4

    pipes.close(ends[0][0])
    assert pipes.widen(ends[-1][0], wide)
    os.close(ends[0][1])
    for source, sink in ends[1:]:
        pipes.close(source)
        os.close(sink)
