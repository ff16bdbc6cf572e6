"""The keeper's journal, as another release or a power cut may have left it."""

import os

import pytest

from hirsel.home.files import boot_id
from hirsel.model.messages import Ended, Started
from hirsel.model.records import Exit
from hirsel.node.keeper.journal import VERSION, Began, Journal, Opened
from hirsel.node.launch.protocol import frame

MARK = 0x3ABCDEF1 << 32


def ended(ticket):
    return Ended(ticket, 0, Exit(at=1.0, code=ticket))


def exit_codes(tmp_path, data):
    (path := tmp_path / "journal").write_bytes(data)
    journal = Journal(str(path))
    journal.take_over(MARK)
    return {ticket: record.exit.code for (ticket, _), record in journal.ended.items()}


@pytest.mark.parametrize(
    "unknown",
    [
        {"type": "Migrated", "to": "elsewhere"},
        {"type": "Ended", "ticket": "x"},
        {},
        7,
        None,
        {"type": b"\xff"},
    ],
)
def test_an_unknown_record_costs_none_of_the_exits_beside_it(tmp_path, unknown):
    data = frame([Opened(VERSION, boot_id()), ended(1), unknown, ended(2)]) + frame([unknown])

    assert exit_codes(tmp_path, data + frame([ended(3)])) == {1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize("tail", [b"\0" * 4096, frame([ended(9)])[:-3], b"\0\0\0\2\xc1\xc1"])
def test_a_torn_end_costs_nothing_before_it(tmp_path, tail):
    began = Began(Started(2, 0, os.getpid(), 1.0), birth=1)

    assert exit_codes(tmp_path, frame([Opened(VERSION, "an earlier boot"), ended(1), began]) + tail) == {
        1: 1,
        2: None,
    }


def test_a_newer_journal_is_refused_by_name_and_left_as_it_is(home):
    home.hirsel("run", "true")
    home.hirsel("down")
    (path,) = home.path.glob("hosts/*/keeper.journal")
    path.write_bytes(newer := frame([{"type": "Opened", "version": VERSION + 1}, ended(1)]))

    said = home.refused("up", status=125)

    assert f"{path} is from a newer release" in said and f"has version {VERSION + 1}" in home.log()
    assert path.read_bytes() == newer


def test_exits_that_were_stored_do_not_pile_up_over_keepers_that_die(tmp_path):
    inherited = []
    for ticket in range(4):
        (journal := Journal(str(tmp_path / "journal"))).take_over(MARK)
        inherited.append([ticket for ticket, _ in journal.ended])
        journal.forget(list(journal.ended))
        journal.add(ended(ticket))
        journal.forget([(ticket, 0)])

    assert all(len(each) <= 1 for each in inherited), inherited
