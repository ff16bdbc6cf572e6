"""An MPI job's ranks are released only when every node is ready and the DVM has placed them."""

from msgspec.structs import replace

from hirsel.model.messages import Go, Ready
from hirsel.model.records import Wiring
from hirsel.scheduling.state import events
from rigs.core import node, pool_of, sent, submitted


def with_prrte(hello):
    return replace(hello, reading=replace(hello.reading, prrte=True))


def test_wiring_that_ends_after_the_controller_went_back_to_its_store_is_done_again():
    pool = pool_of(with_prrte(node("a", local=True)))
    pool.handle(submitted(1, ranks=2, mpi=True))
    ticket = pool.ticket(1)
    wired = events.Wired(ticket, Wiring("dvm", 1))
    pool.report("a", Ready(ticket, 1111))

    pool.restart()

    assert pool.handle(wired) == []
    pool.rejoin("a", tickets=[ticket], reports=[Ready(ticket, 1111)])
    assert pool.core.state.unwired == {ticket}
    assert [go.master_port for _, go in sent(pool.handle(wired), Go)] == [1111]
