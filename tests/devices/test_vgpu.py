"""The vGPU monitors, on what real hosts have shown and on what they may leave out."""

import json
import re
from pathlib import Path

import pytest

from hirsel.devices.simulated.models import MODELS
from hirsel.devices.sysfs.descriptions import parse_creatable, parse_type
from hirsel.devices.sysfs.mdev import MdevMonitor
from hirsel.devices.sysfs.vfio import VfioMonitor
from hirsel.model.gpus.partitions import VgpuType
from hirsel.model.units import GIB, MIB
from rigs.sysfs import V100
from rigs.sysfs_model import Type

CAPTURES = Path(__file__).parents[3] / "shared/data/nvidia"
captured = pytest.mark.skipif(not CAPTURES.exists(), reason="needs the captures from real hosts")


def cards_of(kind):
    monitor = kind(None, "node")
    return [monitor.read(key) for key in monitor.scan().keys]


@captured
def test_a_real_a2_and_a_real_l40s_are_read(tmp_path, monkeypatch):
    for name, text in json.loads((CAPTURES / "vgpu/harvester-sysfs.json").read_text()).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("HIRSEL_SYSFS", str(tmp_path / "sys"))

    (a2,), (l40s,) = cards_of(MdevMonitor), cards_of(VfioMonitor)

    assert (a2.model, a2.memory_bytes, len(a2.vgpu_types)) == ("NVIDIA A2", 16 * GIB, 15)
    assert [kind.name[-2:] for kind in a2.vgpu_types if kind.available] == ["4Q", "4A", "4C"]
    assert (l40s.model, l40s.memory_bytes, len(l40s.vgpu_types)) == ("NVIDIA L40S", 48 * GIB, 23)
    assert (l40s.vgpu_type("nvidia-1150").memory_bytes, l40s.vgpu_type("nvidia-1150").max_instances) == (
        4 * GIB,
        12,
    )


@captured
def test_the_simulated_v100_has_the_real_ones_types():
    lines = (CAPTURES / "vgpu/v100-32gb-descriptions.txt").read_text().splitlines()

    real = [parse_type(id, None, text) for id, _, text in (line.split(" - ") for line in lines)]

    fields = ("id", "memory_bytes", "heads", "frame_rate_limit", "max_resolution", "max_instances")
    ours = MODELS["v100-32gb"].vgpu_types
    assert [[getattr(x, f) for f in fields] for x in real] == [[getattr(x, f) for f in fields] for x in ours]


@captured
@pytest.mark.parametrize(("model", "name"), [("a100-40gb", "harvester-a100-40gb"), ("a30", "gke-a30")])
def test_the_simulated_mig_profiles_are_the_real_ones(model, name):
    rows = re.findall(r"MIG (\S+) +\d+ +\d+/(\d+) +([\d.]+)", (CAPTURES / f"mig/{name}.lgip.txt").read_text())

    ours = [
        (p.name, p.most, pytest.approx(p.memory_bytes / GIB, abs=0.011)) for p in MODELS[model].mig_profiles
    ]
    assert [(name, int(most), float(size)) for name, most, size in rows] == ours


@captured
def test_the_simulated_placements_are_the_real_ones():
    rows = re.findall(r"\{(.*)\}:(\d)", (CAPTURES / "mig/a100-h100.lgipp.txt").read_text())

    assert rows == [(",".join(map(str, p.starts)), str(p.size)) for p in MODELS["h100-80gb"].mig_profiles]


@pytest.mark.parametrize(
    ("name", "description", "fields"),
    [
        (None, None, {}),
        ("GRID T4-0B", "", {"name": "GRID T4-0B", "memory_bytes": 512 * MIB}),
        (None, "Num_Heads=x, framebuffer=2G,\r\nmax_instance=0", {"memory_bytes": 2 * GIB}),
        (None, "low_gm_size: 128MB\nfence: 4\nresolution: 1920x1200", {"max_resolution": "1920x1200"}),
    ],
)
def test_what_a_description_lacks_is_unknown(name, description, fields):
    assert parse_type("t", name, description) == VgpuType(id="t", **fields)


@pytest.mark.parametrize("header", ["", "ID    : vGPU Name\n"])
def test_creatable_types_are_read_with_or_without_a_header(header):
    assert parse_creatable(header) == []
    assert [kind.id for kind in parse_creatable(header + "7 : A-1Q\n8\n9 : A-2Q\n")] == [
        "nvidia-7",
        "nvidia-8",
        "nvidia-9",
    ]


def test_types_with_no_name_and_no_description_can_still_be_leased(sysfs, new_home):
    sysfs.add_mdev_card(
        "0000:3b:00.0", [Type(1, None, 1024, 3, described=False), Type(2, None, 2048, 1, described=False)]
    )
    home = new_home(env=sysfs.env | {"LIBVIRT_DEFAULT_URI": "test:///default"})
    home.hirsel("up")

    home.hirsel("lease", "--offering", "nvidia-1")

    assert [list(each.values()) for each in home.offerings("memory_bytes", "used", "max")] == [
        [None, 1, 3],
        [None, 0, 0],
    ]
    assert "1 / 3" in home.hirsel("offerings").stdout


def test_vendor_vfio_without_nvml_takes_sizes_from_names_and_remembers_types(sysfs, monkeypatch):
    sysfs.add_vendor_card("0000:26:00.0", V100, header=False)
    monkeypatch.setenv("HIRSEL_SYSFS", str(sysfs.path))
    monitor = VfioMonitor(None, "node")
    (key,) = monitor.scan().keys
    monitor.read(key)

    sysfs.create(key, 360)

    card = monitor.read(key)
    assert [(kind.max_instances, kind.available) for kind in card.vgpu_types] == [(t.most, 0) for t in V100]
    assert [vgpu.type for vgpu in card.vgpus] == ["nvidia-360"]
