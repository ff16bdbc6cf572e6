"""Monitors from another package, found by a real entry point."""

import os

import pytest

from hirsel.devices.registry import check_settings
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.monitor_settings import DeviceSettings
from rigs.probing import health, said

PLUGIN = """
import os, time
from msgspec import Struct
from hirsel.devices import Monitor, Scan
from hirsel.model.gpus.cards import Card

class Options(Struct):
    pci: str = "0000:ff:00.0"
    padding: str = ""

class Acme(Monitor):
    options_type = Options

    def scan(self):
        print("chatter on standard output")
        {scan}
        return Scan(("only",))

    def read(self, key):
        {read}
        return Card(uuid="ACME-1", model="Acme", memory_bytes=8, total_bytes=8,
                    pci_address=self.options.pci, temperature_celsius=55)

{module}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(scan="", read="", module=""):
        site = tmp_path / "site"
        info = site / "acme-1.0.dist-info"
        info.mkdir(parents=True)
        name = f"acme_{tmp_path.name}"
        (site / f"{name}.py").write_text(PLUGIN.format(scan=scan, read=read, module=module))
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[hirsel.monitors]\nacme = {name}:Acme\n")
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        monkeypatch.syspath_prepend(site)

    return install


def test_a_plugin_runs_unasked_and_does_not_disturb_cudas_numbers(install, nvml, probing):
    install()
    card = nvml.add_card()

    cards = probing(options={"acme": {"pci": "01:00.0", "padding": "x" * 200_000}}).read().cards

    assert [(each.uuid, each.index, each.cuda_index) for each in cards] == [
        ("ACME-1", 0, None),
        (card.uuid, 1, 0),
    ]


def test_only_the_named_monitors_run(install, nvml, probing):
    install()
    nvml.add_card()

    assert [card.uuid for card in probing(monitors=("acme",)).read().cards] == ["ACME-1"]
    assert probing(monitors=()).read().cards == ()


def test_reports_merge_by_pci_address(install, nvml, probing):
    install()
    card = nvml.add_card(pci="00000000:FF:00.0", temperature=None)
    probe = probing()

    [merged] = probe.read().cards
    assert (merged.uuid, merged.model, merged.temperature_celsius) == (card.uuid, card.model, 55)

    card.set(fault="lost")
    assert health(probe.read()) == [False]


def test_a_plugins_options_are_checked(install):
    install()

    with pytest.raises(BadRequest, match="did you mean pci"):
        check_settings(DeviceSettings(options={"acme": {"pcie": ""}}))


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"module": "import no_such_module"}, "cannot be loaded: ModuleNotFoundError"),
        ({"module": "Acme = 3"}, "not a Monitor class"),
        ({"module": "os.abort()"}, "the acme monitor crashed the probe"),
        ({"scan": "1 / 0"}, "ZeroDivisionError"),
        ({"scan": "return None"}, "Expected `object`, got `null`"),
        ({"scan": "raise SystemExit"}, "the acme monitor crashed the probe"),
        ({"scan": "time.sleep(600)"}, "the acme monitor gave no answer"),
        ({"read": "return 'a card'"}, "Expected `object`, got `str`"),
        ({"read": "os.abort()"}, "the card crashed the probe"),
    ],
)
def test_a_broken_plugin_takes_no_other_cards_down(install, nvml, probing, flaw, words):
    install(**flaw)
    card = nvml.add_card()

    survey = probing().read()

    assert [(each.uuid, each.cuda_index) for each in survey.cards if each.healthy] == [(card.uuid, 0)]
    assert words in said(survey, "error")
