"""The bounded, stored history of readings."""

import asyncio
import sqlite3

import pytest

from hirsel.controller.telemetry.card_history import History
from hirsel.scheduling.state import events
from rigs.core import gib, node, pool_of


class Watch:
    """A pool of one card, and the history that samples it."""

    def __init__(self, path):
        self.path, self.pool, self.history = path, pool_of(node(cards=[gib(16)])), History(str(path))

    def read(self, now, heat):
        self.pool.now = now
        self.pool.read("n1/0", temperature_celsius=heat)
        self.history.sample(self.pool.core.state)
        self.of("day")  # which waits for the disk, as the seconds between samples do

    def of(self, span):
        cards = self.pool.core.state.nodes["n1"].record.cards
        return asyncio.run(self.history.of("n1", cards, span, self.pool.now))

    def heat(self, span, points):
        card = self.of(span)["cards"][0]
        return card["temperature_celsius"][-points:], card["peaks"]["temperature_celsius"][-points:]

    def restart(self):
        self.history.close()
        self.history = History(str(self.path))


@pytest.fixture
def watch(tmp_path):
    yield (watch := Watch(tmp_path / "readings.db"))
    watch.history.close()


def test_a_point_has_the_mean_and_the_peak_of_its_step_and_a_gap_stays_a_gap(watch):
    for now, heat in ((3000, 41), (3005, None), (3009, 91), (3020, 0)):
        watch.read(now, heat)

    assert watch.heat("hour", 4) == ([None, 66, None, 0], [None, 91, None, 0])
    assert watch.heat("day", 2) == ([None, 44], [None, 91])
    assert set(watch.of("hour")["cards"][0]["power_watts"]) == {None}


def test_a_restart_keeps_the_points_and_leaves_a_break_however_short_it_is(watch):
    for now, heat in ((3000, 40), (3300, 90)):
        watch.read(now, heat)
    assert watch.of("hour")["breaks"] == []

    watch.restart()
    watch.read(3302, 50)
    for _ in range(2):
        assert watch.heat("day", 2) == ([40, 70], [40, 90])
        assert (watch.of("hour")["breaks"], watch.of("day")["breaks"]) == ([359], [287])
        watch.restart()


def test_a_lost_node_has_no_readings(watch):
    watch.read(3000, 40)
    watch.pool.handle(events.Left("n1"))
    watch.pool.wait(10)
    watch.history.sample(watch.pool.core.state)
    watch.pool.rejoin("n1")
    watch.read(3020, 50)

    assert watch.heat("hour", 3)[0] == [40, None, 50] and watch.of("hour")["breaks"] == [359]


def test_nothing_older_than_its_span_is_stored_whatever_the_clock_does(watch):
    def stored():
        watch.restart()
        sql = sqlite3.connect(watch.path)
        counts = dict(sql.execute("SELECT step, count(*) FROM points GROUP BY step"))
        sql.close()
        return counts

    for hour in range(100, 150):
        watch.read(hour * 3600, 40)
    assert stored() == {10: 1, 300: 24}
    for now in (2e9, 5000):
        watch.read(now, 7)
        assert stored() == {10: 1, 300: 1}


def test_a_file_that_is_damaged_or_cannot_be_written_is_told_of_and_costs_only_the_history(watch):
    watch.path.write_bytes(b"not a database" * 1000)
    watch.read(3000, 40)
    assert "damaged" in watch.of("hour")["problem"]
    watch.read(3010, 50)
    assert watch.heat("hour", 2)[0] == [40, 50] and watch.of("hour")["problem"] is None

    watch.restart()
    watch.path.unlink()
    watch.path.mkdir()
    watch.read(3020, 60)
    assert watch.heat("hour", 1)[0] == [60] and "cannot be stored" in watch.of("hour")["problem"]
