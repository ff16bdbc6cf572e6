"""The bounded history of readings."""

from hirsel.controller.telemetry.card_history import Ring


def add(ring, now, value):
    ring.add(now, (value, None, 0, 0, 0))


def test_a_point_is_the_mean_of_its_step_and_a_gap_stays_a_gap():
    ring = Ring(10, 4)
    for now, value in ((1000, 10), (1005, None), (1009, 20), (1020, 0)):
        add(ring, now, value)

    assert ring.until(1020)["utilization"] == [None, 15, None, 0]
    assert ring.until(1020)["used_bytes"] == [None] * 4
    assert ring.until(1045)["utilization"] == [None, 0, None, None]


def test_old_points_never_come_round_again_whatever_the_clock_does():
    ring = Ring(10, 4)
    for step in range(100, 110):
        add(ring, step * 10, step)
    assert ring.until(1090)["utilization"] == [106, 107, 108, 109]

    add(ring, 1110, 1)
    assert ring.until(1110)["utilization"] == [108, 109, None, 1]
    for now in (2e9, 500):
        add(ring, now, 7)
        assert ring.until(now)["utilization"] == [None, None, None, 7]
