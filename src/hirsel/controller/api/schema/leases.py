"""These types describe the JSON of offerings, leases and guests."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.jobs import Gpu
from hirsel.controller.api.schema.values import Amount, Kind, Time, Words
from hirsel.model.external_leases import HolderKind


class VgpuType(TypedDict):
    type: str
    name: str | None
    heads: int | None
    frame_rate_limit: int | None
    max_resolution: str | None
    max_instances: int | None


class OfferingSum(TypedDict):
    name: str
    kind: Kind
    memory_bytes: Annotated[int | None, Meta(description="The least that a slice has, on any card.")]
    most_memory_bytes: int | None
    used: int
    max: Annotated[int, Meta(description="`used`, and what could be granted if only this were asked for.")]
    gives: str
    count: int
    fraction: float | None
    profile: str | None
    vgpu: VgpuType | None
    for_guests: bool
    gpu_model: list[str]
    cap: int | None
    source: Literal["found", "config", "command"]
    simulated: bool


class NodeCount(TypedDict):
    name: str
    used: int
    max: int


class Offering(OfferingSum):
    nodes: list[NodeCount]


class Offerings(TypedDict):
    offerings: list[Offering]


class Definition(TypedDict, total=False):
    """One of `gpu` and `vgpu` is needed."""

    gpu: Amount
    vgpu: str
    count: int
    gpu_model: Words
    isolated: bool
    cap: int


class Named(TypedDict):
    name: str


class Device(Gpu):
    start: int | None
    pci_address: str | None
    hostdev: str | None


class Lease(TypedDict):
    id: str
    state: Literal["making", "held", "releasing", "released"]
    problem: str | None
    offering: str
    count: int
    kind: HolderKind
    holder: str
    guest_uuid: str | None
    token: str | None
    node: str
    made_at: Time
    gpus: list[Device]
    hostdev: Annotated[str | None, Meta(description="For a libvirt definition.")]


class Leases(TypedDict):
    leases: list[Lease]


class Leasing(TypedDict):
    offering: str
    holder: NotRequired[str]
    kind: NotRequired[Literal["other", "kubernetes"]]
    count: NotRequired[int]
    node: NotRequired[str]
    uuid: NotRequired[str]
    token: NotRequired[Annotated[str, Meta(description="Makes the request safe to repeat.")]]
    wanted: NotRequired[Annotated[int, Meta(description="How many such leases Kubernetes wants in all.")]]


class Releasing(TypedDict, total=False):
    force: bool


class Released(TypedDict):
    """One that was released before has only the first three fields."""

    id: str
    state: Literal["releasing", "released"]
    problem: str | None
    offering: NotRequired[str]
    count: NotRequired[int]
    kind: NotRequired[HolderKind]
    holder: NotRequired[str]
    guest_uuid: NotRequired[str | None]
    token: NotRequired[str | None]
    node: NotRequired[str]
    made_at: NotRequired[Time]
    gpus: NotRequired[list[Device]]
    hostdev: NotRequired[str | None]


class GuestGpu(TypedDict):
    device: str
    offering: str | None
    lease: str | None
    needs_restart: bool
    problem: str | None


class Guest(TypedDict):
    name: str
    uuid: str
    node: str
    running: bool | None
    gpus: list[GuestGpu]


class Guests(TypedDict):
    guests: list[Guest]
    problems: Annotated[dict[str, str], Meta(description="By node.")]


class Detaching(TypedDict):
    guest: str
    offering: NotRequired[str]
    node: NotRequired[str]
    uuid: NotRequired[str]


class Attaching(TypedDict):
    guest: str
    offering: str
    count: NotRequired[int]
    node: NotRequired[str]
    uuid: NotRequired[str]


class Attached(TypedDict):
    guest: str
    node: str
    changed: bool
    needs_restart: bool
    leases: list[Lease]
    unleased: Annotated[list[str], Meta(description="Devices of the offering that it was given by hand.")]
    unplugged: Annotated[list[str], Meta(description="Devices that were another guest's, or did not exist.")]


class Detached(TypedDict):
    guest: str
    node: str
    leases: list[Released]
    unplugged: list[str]
