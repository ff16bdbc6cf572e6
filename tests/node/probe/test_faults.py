"""Faults outlast a restart of the probe, as far as the disk allows."""

import json

import pytest

from rigs.probing import health


@pytest.fixture
def card(nvml):
    return nvml.add_card()


def faulted(probing, card, state_file):
    probe = probing(state_file=state_file)
    assert health(probe.read()) == [True]
    card.raise_xid(48)
    assert health(probe.read()) == [False]
    return probe


def test_a_fault_outlasts_a_restart_and_so_does_clearing_it(probing, card, tmp_path):
    faulted(probing, card, tmp_path / "faults")

    restarted = probing(state_file=tmp_path / "faults")
    assert "XID 48" in restarted.read().cards[0].problem

    restarted.probe.clear(card.uuid)
    assert health(probing(state_file=tmp_path / "faults").read()) == [True]


def test_a_fault_does_not_outlast_a_reboot(probing, card, tmp_path):
    path = tmp_path / "faults"
    faulted(probing, card, path)

    path.write_text(json.dumps(json.loads(path.read_text()) | {"boot": "an earlier one"}))

    assert health(probing(state_file=path).read()) == [True]


@pytest.mark.parametrize("content", [b"", b'{"boot": "\xff', b'{"boot": 1, "faults": []}'])
def test_a_damaged_file_is_replaced(probing, card, tmp_path, content):
    (tmp_path / "faults").write_bytes(content)

    faulted(probing, card, tmp_path / "faults")

    assert health(probing(state_file=tmp_path / "faults").read()) == [False]


def test_a_fault_is_saved_once_the_disk_takes_it(probing, card, tmp_path):
    path = tmp_path / "missing" / "faults"
    probe = faulted(probing, card, path)

    path.parent.mkdir()
    probe.read()

    assert health(probing(state_file=path).read()) == [False]
