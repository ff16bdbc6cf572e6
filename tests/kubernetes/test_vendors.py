"""A container is given another vendor's card as that card's monitor says."""

from hirsel.config.kubernetes import KubernetesSettings
from hirsel.devices import Binding, Card, Vendor
from hirsel.kubernetes.allocation import container_response
from hirsel.kubernetes.protocol import plugin
from hirsel.kubernetes.slots import Slice, Slot, as_found


def test_a_container_gets_the_monitors_variables_and_files_and_nothing_of_nvidias():
    binding = Binding(Vendor("acme", ("ACME_VISIBLE_DEVICES",)), "7", ("/dev/acme7",))
    card = Card(uuid="ACME-1", model="Acme", memory_bytes=8, total_bytes=8, vendor="acme", binding=binding)
    share = Slice(uuid=card.uuid, card_uuid=card.uuid, kind="share", memory_bytes=4)
    slot = as_found(Slot(lease="1", resource="hirsel/gpu", key="k/0", number=0, slices=(share,)), [card])
    settings = KubernetesSettings(cdi=True, torch_cap=True)

    response = container_response(slot.resource, ["id"], list(slot.slices), settings)

    answer = plugin.ContainerAllocateResponse(**response)
    assert {each.key: each.value for each in answer.envs} == {
        "ACME_VISIBLE_DEVICES": "7",
        "CUDA_VISIBLE_DEVICES": "",
        "NVIDIA_VISIBLE_DEVICES": "",
        "HIRSEL_DEVICE": "acme:0",
        "HIRSEL_GPU_UUIDS": "ACME-1",
        "HIRSEL_GPU_MEMORY": "4",
        "HIRSEL_ALLOCATION": "hirsel/gpu id",
    }
    assert [(x.host_path, x.container_path) for x in answer.devices] == [("/dev/acme7", "/dev/acme7")]
    assert not answer.cdi_devices
