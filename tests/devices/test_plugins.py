"""Monitors from another package, found by a real entry point."""

import os

import pytest

from hirsel.devices import Binding, Vendor
from hirsel.devices.registry import check_settings
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.monitor_settings import DeviceSettings
from rigs.probing import health, said

PLUGIN = """
import os, time
from msgspec import Struct
from hirsel.devices import Binding, Monitor, Scan, Vendor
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
        ({"module": "Acme.vendor = Vendor('acme', ('A=B',))"}, "must be a tuple of names"),
        ({"module": "Acme.vendor = Vendor('acme', 'ACME')"}, "must be a tuple of names"),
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


DECLARED = "Acme.vendor = Vendor('roadrunner', ('ACME_VISIBLE_DEVICES',))"
ROADRUNNER = Vendor("roadrunner", ("ACME_VISIBLE_DEVICES",))
GPU_UUID = "return Card(uuid='GPU-1', model='Acme', memory_bytes=8, total_bytes=8)"


@pytest.mark.parametrize(
    ("plugin", "vendor", "binding", "cuda_index"),
    [
        ({}, "acme", Binding(Vendor("acme", device_type="cuda")), None),
        ({"module": "Acme.vendor = 0x1002"}, "acme", Binding(Vendor("acme", device_type="cuda")), None),
        ({"read": GPU_UUID}, "nvidia", None, 0),
        ({"read": GPU_UUID, "module": DECLARED}, "roadrunner", Binding(ROADRUNNER), None),
    ],
)
def test_a_cards_vendor_comes_from_its_monitor(install, probing, plugin, vendor, binding, cuda_index):
    install(**plugin)

    [card] = probing(monitors=("acme",)).read().cards

    assert (card.vendor, card.binding, card.cuda_index) == (vendor, binding, cuda_index)


def test_the_vendor_of_a_monitor_that_hangs_is_known_all_the_same(install, probing):
    install(scan="time.sleep(600)", module=DECLARED)
    probe = probing(monitors=("acme",), deadline=0.2)

    assert probe.read().cards == () and probe.probe.vendors == [ROADRUNNER]


BOUND = (
    "return Card(uuid='ACME-1', model='Acme', memory_bytes=2**30, total_bytes=2**30, "
    "binding=Binding(self.vendor, '7', ('/dev/acme7',)))"
)


@pytest.mark.parametrize(
    ("plugin", "with_card", "without"),
    [({}, "cuda:0||unset", "cpu||unset"), ({"module": DECLARED, "read": BOUND}, "roadrunner:0||7", "cpu||")],
)
def test_a_job_is_given_a_plugins_card_as_the_plugin_says(install, new_home, plugin, with_card, without):
    install(**plugin)
    home = new_home(env={"PYTHONPATH": os.environ["PYTHONPATH"]})
    home.configure('[node]\nmonitors = ["acme"]\n')
    show = "sh", "-c", 'echo "$HIRSEL_DEVICE|${CUDA_VISIBLE_DEVICES-unset}|${ACME_VISIBLE_DEVICES-unset}"'

    assert home.hirsel("run", "--gpu", "1", *show).stdout.strip() == with_card
    assert home.hirsel("run", *show).stdout.strip() == without
