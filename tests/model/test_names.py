"""How people name jobs, network addresses and cards."""

import pytest

from hirsel.model.addresses import DEFAULT_PORT, format_address, parse_address
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.cards import Card, selects
from hirsel.model.jobs.job_ids import Ref, parse_ref


@pytest.mark.parametrize(("text", "ref"), [("12", Ref(12)), ("12.0", Ref(12, 0)), ("12.70", Ref(12, 70))])
def test_job_ids(text, ref):
    assert parse_ref(f"{text}\n") == ref
    assert str(ref) == text


@pytest.mark.parametrize("text", ["", "12.", "12_7", "-1", "1.2.3", "9" * 19])
def test_a_wrong_job_id_is_refused(text):
    with pytest.raises(BadRequest, match="is not a job id"):
        parse_ref(text)


@pytest.mark.parametrize(
    ("value", "address"),
    [
        ("gpu-1.lab.example:9000", ("gpu-1.lab.example", 9000)),
        ("192.0.2.7", ("192.0.2.7", DEFAULT_PORT)),
        ("[::1]:9000", ("::1", 9000)),
        (":9000", ("0.0.0.0", 9000)),
        (9000, ("0.0.0.0", 9000)),
        ("localhost:0", ("localhost", 0)),
    ],
)
def test_addresses(value, address):
    assert parse_address(value, "--listen") == address
    assert parse_address(format_address(*address), "--listen") == address


@pytest.mark.parametrize("value", ["", ":", "host:65536", "http://host:1", "a..b", "::1", "a b", True])
def test_a_wrong_address_is_refused(value):
    with pytest.raises(BadRequest, match=r"^--listen '.*' is not an address"):
        parse_address(value, "--listen")


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("3", True),
        ("12", False),
        ("gpu-12AB", True),
        ("12ab", True),
        ("34cd", False),
        ("00000000:00:1E.0", True),
        ("00:1e", True),
        ("0001:00:1e.0", False),
        ("", False),
    ],
)
def test_a_card_is_selected_by_index_uuid_or_pci_address(selector, chosen):
    card = Card(
        uuid="GPU-12ab34cd", model="T4", memory_bytes=1, total_bytes=1, index=3, pci_address="0000:00:1e.0"
    )

    assert selects(selector, card) == chosen
