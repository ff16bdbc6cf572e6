"""The stand-ins keep the rules of what they stand in for."""

import errno
import json
import os
import subprocess
import sys
import textwrap
import uuid

import pytest

from rigs.libvirt import libvirt
from rigs.pools import eventually
from rigs.sysfs import V100, Type, sysfs

__all__ = ["libvirt", "sysfs"]

CARD = "0000:26:00.0"
_PRELUDE = """
import itertools, json
from ctypes import byref, c_uint
from pynvml import *

nvmlInit()
card = nvmlDeviceGetHandleByIndex(0)

def error(function, *args):
    try:
        function(*args)
    except NVMLError as raised:
        return type(raised).__name__.removeprefix("NVMLError_")

def listed(function, kind, *args):
    room, count = (kind * 8)(), c_uint(8)
    function(*args, room, byref(count))
    return room[: count.value]

def placements(id):
    found = listed(nvmlDeviceGetGpuInstancePossiblePlacements, c_nvmlGpuInstancePlacement_t, card, id)
    return [(id, each.start, each.size) for each in found]

def instances(id):
    return listed(nvmlDeviceGetGpuInstances, c_nvmlGpuInstance_t, card, id)

def create(id, start, size):
    at = c_nvmlGpuInstancePlacement_t(start, size)
    return nvmlDeviceCreateGpuInstanceWithPlacement(card, id, byref(at))
"""


def ask(code):
    """The `answer` of this code, run against the real binding in a process of its own."""
    program = f"{_PRELUDE}\n{textwrap.dedent(code)}\nprint(json.dumps(answer))"
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


@pytest.mark.parametrize(
    ("ids", "counts"), [((19, 14, 9, 5, 0), [298, 19]), ((19, 15, 14, 9, 5, 0), [723, 78])]
)
def test_mig_allows_as_many_layouts_as_a_real_card(nvml, ids, counts):
    nvml.add_card().enable_mig("a100-40gb")

    assert counts == ask(f"""
        choices = [each for id in {ids} for each in placements(id)]
        answer = [0, 0]

        def explore(first):
            full = True
            for number, choice in enumerate(choices):
                try:
                    made = create(*choice)
                except NVMLError_InsufficientResources:
                    continue
                full = False
                if number >= first:
                    explore(number + 1)
                nvmlGpuInstanceDestroy(made)
            answer[0] += 1
            answer[1] += full

        explore(0)
    """)


def test_mig_profiles_have_gaps_and_an_end(nvml):
    nvml.add_card().enable_mig("a30")

    assert ask("""
        info = nvmlDeviceGetGpuInstanceProfileInfo
        answer = [error(info, card, index) for index in (2, 99)]
        answer += [(p.id, p.name, p.instanceCount, p.memorySizeMB) for p in (info(card, 1), info(card, 7))]
        answer += [info(card, 3, version=1).memorySizeMB]
    """) == [
        "NotSupported",
        "InvalidArgument",
        [5, "MIG 2g.12gb", 2, 11_968],
        [21, "MIG 1g.6gb+me", 1, 5952],
        24_000,
    ]


def test_a_mig_instance_outlives_its_maker(nvml):
    card = nvml.add_card().enable_mig("a100-40gb")

    name, model, same_id, mib, gap = ask("""
        made = create(9, 4, 4)
        profile = nvmlGpuInstanceGetComputeInstanceProfileInfo(made, NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE, 0)
        nvmlGpuInstanceCreateComputeInstance(made, profile.id)
        device = nvmlDeviceGetMigDeviceHandleByIndex(card, 4)
        answer = [
            nvmlDeviceGetUUID(device),
            nvmlDeviceGetName(device),
            nvmlDeviceGetGpuInstanceId(device) == nvmlGpuInstanceGetInfo(made).id,
            nvmlDeviceGetMemoryInfo(device).total >> 20,
            error(nvmlDeviceGetMigDeviceHandleByIndex, card, 0),
        ]
    """)

    assert (model, same_id, mib, gap) == ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", True, 20_096, "NotFound")
    assert card.layout() == [(4, "3g.20gb", name)]
    card.reboot()
    assert card.layout() == []


def test_mig_refuses_what_the_driver_refuses(nvml):
    card = nvml.add_card().enable_mig("a100-40gb")
    busy = card.cut("1g.5gb+me", 1)
    card.use(busy.uuid, {7: 100})
    parts = """
        [part] = instances(20)
        [compute] = listed(nvmlGpuInstanceGetComputeInstances, c_nvmlComputeInstance_t, part, 0)
        answer = [error(nvmlComputeInstanceDestroy, compute), error(nvmlGpuInstanceDestroy, part)]
    """

    assert ask("answer = [error(create, *each) for each in [(14, 3, 2), (14, 0, 2), (20, 6, 1)]]") == [
        "InvalidArgument",
        "InsufficientResources",
        "InsufficientResources",
    ]
    assert ask(parts) == ["InUse", "InUse"]
    card.set(privileged=False)
    assert ask("""
        [process] = nvmlDeviceGetComputeRunningProcesses(nvmlDeviceGetMigDeviceHandleByIndex(card, 1))
        answer = [process.pid, error(placements, 19), error(instances, 19), error(create, 19, 6, 1)]
    """) == [7, *["NoPermission"] * 3]
    card.use(busy.uuid, {})
    card.set(privileged=True, errors={"nvmlGpuInstanceDestroy": "unknown"})
    assert ask(parts) == [None, "Unknown"]
    assert card.layout() == [(1, "1g.5gb+me", None)]


def test_nvml_describes_vgpu_types(nvml):
    facts = {"name": "L40S-4Q", "mib": 4096, "heads": 4, "frame_rate": 60, "resolution": (7680, 4320)}
    nvml.add_card(pci="00000000:2A:00.0", vgpu_types=[{"id": 1150, "most": 12, **facts}])

    assert ask("""
        card = nvmlDeviceGetHandleByPciBusId("0000:2a:00.0")
        [id] = nvmlDeviceGetSupportedVgpus(card)
        facts = "Name", "FramebufferSize", "NumDisplayHeads", "FrameRateLimit", "Resolution"
        answer = [globals()["nvmlVgpuTypeGet" + fact](id) for fact in facts]
        answer += [nvmlVgpuTypeGetMaxInstances(card, id)]
    """) == ["L40S-4Q", 4096 << 20, 4, 60, [7680, 4320], 12]


def refusal(path, text):
    """The errno of write(), if it fails."""
    with path.open("wb", buffering=0) as file:
        try:
            file.write(str(text).encode())
        except OSError as error:
            return error.errno
    return None


def type_folder(sysfs, type_id, parent=CARD):
    return sysfs.path / f"class/mdev_bus/{parent}/mdev_supported_types/nvidia-{type_id}"


def available(sysfs, *where):
    return int((type_folder(sysfs, *where) / "available_instances").read_text())


def test_an_mdev_card_holds_one_size_up_to_its_limit(sysfs):
    sysfs.add_mdev_card(CARD, V100)
    create, key = type_folder(sysfs, 359) / "create", str(uuid.uuid4())
    device = sysfs.path / "bus/mdev/devices" / key

    assert [refusal(create, text) for text in (key, key, "junk")] == [None, errno.EEXIST, errno.EINVAL]
    assert (device / "mdev_type").resolve() == create.parent.resolve()
    assert device.resolve().parent.name == CARD
    assert (available(sysfs, 359), available(sysfs, 357)) == (1, 0)
    other = sysfs.create(CARD, 359)
    assert refusal(create, uuid.uuid4()) == errno.EUSERS
    sysfs.set_busy(key, True)
    with subprocess.Popen(["sh", "-c", 'echo 1 >"$0"', device / "remove"]) as removing:
        eventually(sysfs.stalled)
        sysfs.set_busy(key, False)
    assert removing.returncode == 0
    assert not device.is_symlink()
    assert sysfs.vgpus() == {other: 359}


def test_virtual_functions_share_their_cards_limit(sysfs):
    functions = sysfs.add_sriov_card(CARD, [Type(746, None, most=2, described=False)], functions=3)

    sysfs.create(CARD, 746)
    assert [available(sysfs, 746, each) for each in functions] == [0, 1, 1]
    sysfs.create(CARD, 746)
    assert [available(sysfs, 746, each) for each in functions] == [0, 0, 0]
    assert (sysfs.path / "class/mdev_bus" / functions[2] / "physfn").resolve().name == CARD
    assert not (type_folder(sysfs, 746, functions[0]) / "name").exists()


def test_vendor_vfio_lists_shrink(sysfs):
    functions = sysfs.add_vendor_card(CARD, V100, functions=2, header=False)
    used, free = (sysfs.path / "bus/pci/devices" / each / "nvidia" for each in functions)

    (used / "current_vgpu_type").write_text("357")
    assert sysfs.vgpus() == {"0000:26:00.4": 357}
    assert (used / "creatable_vgpu_types").read_text() == ""
    assert (free / "creatable_vgpu_types").read_text() == "357   : GRID V100D-4Q\n"
    assert refusal(free / "current_vgpu_type", 358) == errno.EINVAL
    (used / "current_vgpu_type").write_text("0")
    assert sysfs.vgpus() == {}


def test_a_vfio_card_is_bound_to_its_driver(sysfs):
    sysfs.add_vfio_card(CARD)
    device = sysfs.path / "bus/pci/drivers/vfio-pci" / CARD

    assert (device / "driver").resolve().name == "vfio-pci"
    assert [(device / name).read_text() for name in ("vendor", "class")] == ["0x10de\n", "0x030200\n"]


def test_writes_can_fail_or_be_denied(sysfs):
    sysfs.add_mdev_card(CARD, V100)
    create = type_folder(sysfs, 357) / "create"

    sysfs.fail_writes(errno.EIO, after=1)
    assert [refusal(create, uuid.uuid4()) for _ in range(3)] == [None, errno.EIO, errno.EIO]
    assert os.access(create, os.W_OK)
    sysfs.deny_writes(True)
    assert not os.access(create, os.W_OK)
    with pytest.raises(PermissionError):
        create.open("w")


@pytest.mark.parametrize(
    ("when", "killed", "made"), [("before", True, 0), ("after", True, 1), ("before", False, 1)]
)
def test_a_stalled_writer_can_be_killed_or_resumed(sysfs, when, killed, made):
    sysfs.add_mdev_card(CARD, V100)
    sysfs.stall_writes(when)
    writer = subprocess.Popen(["sh", "-c", f'echo {uuid.uuid4()} > "$0"', type_folder(sysfs, 357) / "create"])
    eventually(sysfs.stalled)

    assert available(sysfs, 357) == (8 if when == "before" else 7)
    if killed:
        writer.kill()
    else:
        sysfs.resume()
    writer.wait(30)
    assert (len(sysfs.vgpus()), sysfs.stalled()) == (made, False)


def test_libvirt_keeps_guests_and_their_devices(libvirt, tmp_path):
    name, key, device = """a <&"' b""", str(uuid.uuid4()), tmp_path / "device.xml"
    source = f"<source><address uuid='{key}'/></source>"
    device.write_text(f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'>{source}</hostdev>")
    libvirt.define(name)
    libvirt.start(name)

    libvirt.virsh("attach-device", name, device, "--config")
    with pytest.raises(AssertionError, match="already in the domain configuration"):
        libvirt.virsh("attach-device", name, device, "--config")
    libvirt.validate(libvirt.xml(name))
    libvirt.clone(name, "copy")
    libvirt.stop()
    libvirt.resume()

    assert libvirt.hostdevs(name) == libvirt.hostdevs("copy") == [key]
    assert key not in libvirt.xml(name, live=True)
    assert len(libvirt.processes()) == 1
    libvirt.destroy(name)
    libvirt.undefine(name)
    assert libvirt.virsh("list", "--all", "--name") == "copy"
