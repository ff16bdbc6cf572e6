"""When a pod counts as over its share."""

from hirsel.model.gpus.memory_caps import cap_bytes, limit_bytes
from hirsel.model.pods import PodUse
from hirsel.model.units import GIB, MIB


def test_a_pod_that_fills_the_cap_of_a_small_share_is_not_over_it():
    def overrun(used):
        names = dict.fromkeys(("namespace", "name", "container", "resource", "card_uuid"), "x")
        limit = limit_bytes(GIB, 80 * GIB)
        return PodUse(**names, leases=(), memory_bytes=GIB, used_bytes=used, limit_bytes=limit).overrun

    assert overrun(cap_bytes(GIB, 80 * GIB) + 689 * MIB) is None
    assert overrun(2 * GIB) == "uses 2 GiB of GPU memory, and its share is 1 GiB"
