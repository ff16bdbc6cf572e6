"""Wrong settings get one clear message, and checking them touches no hardware."""

import subprocess
import sys

import pytest

from hirsel.devices import pci_address
from hirsel.devices.registry import check_settings
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.monitor_settings import DeviceSettings


def refusal(**settings):
    with pytest.raises(BadRequest) as caught:
        check_settings(DeviceSettings(**settings))
    return str(caught.value)


def test_an_unknown_monitor_gets_its_near_match():
    assert refusal(monitors=("nvlm",)) == "there is no monitor 'nvlm'; did you mean nvml?"
    assert "did you mean simulated?" in refusal(options={"simulate": {}})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"fault_xid": [1]}, "[monitors.nvml] has no option 'fault_xid'; did you mean fault_xids?"),
        ({"fault_xids": 48}, "[monitors.nvml] fault_xids is wrong: expected array, got int"),
        ({"fault_xids": [1, "x"]}, "[monitors.nvml] fault_xids[1] is wrong: expected int, got str"),
    ],
)
def test_a_wrong_option_is_named(table, message):
    assert refusal(options={"nvml": table}) == message


@pytest.mark.parametrize(
    ("cards", "words"),
    [
        ("", "no simulated cards are named"),
        ("t4,", "lack a model"),
        ("h100-80g", "did you mean h100-80gb?"),
        ("a100:2", "did you mean a100-40gb or a100-80gb?"),
        ("radeon\x1b", "'radeon\\x1b'; choose from t4, "),
        ("t4:0", "from 1 to 256"),
        ("t4:two", "'two' is not a whole number"),
        ("t4:200,a30:57", "limit of 256"),
        ("t4+MIG:2", "a t4 has no MIG; these have: a30"),
        ("a30+mig+vgpu", "'+mig+vgpu' is unknown"),
        ("t4+mps", "'+mps' is unknown"),
    ],
)
def test_wrong_simulated_cards_are_refused(cards, words):
    assert words in refusal(monitors=("simulated",), options={"simulated": {"cards": cards}})


def test_checking_does_not_even_import_the_binding():
    script = """
import sys
from hirsel.devices.registry import check_settings
from hirsel.model.gpus.monitor_settings import DeviceSettings
check_settings(DeviceSettings(monitors=("nvml",), options={"nvml": {"fault_xids": [13]}}))
assert "pynvml" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("00000000:00:1E.0", "0000:00:1e.0"),
        ("00010000:3B:00.0", "10000:3b:00.0"),
        ("3b:00.1", "0000:3b:00.1"),
        ("GPU-3b", None),
    ],
)
def test_pci_addresses_take_the_form_of_sysfs(text, address):
    assert pci_address(text) == address
