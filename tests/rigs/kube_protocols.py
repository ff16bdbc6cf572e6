"""The kubelet's gRPC protocols, from the descriptors that are compiled into its binary."""

import functools
import mmap

from google.protobuf import descriptor_pb2, descriptor_pool

DEVICE_PLUGIN = "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto"
POD_RESOURCES = "k8s.io/kubelet/pkg/apis/podresources/v1/api.proto"
RUNTIME = "k8s.io/cri-api/pkg/apis/runtime/v1/api.proto"
_LAST_FIELD = b"\x62\x06proto3"  # `syntax`, which has the highest number in these files


@functools.cache
def read(kubelet, protocol):
    """A protocol's FileDescriptorProto."""
    name = f"staging/src/{protocol}"
    first_field = descriptor_pb2.FileDescriptorProto(name=name).SerializeToString()
    with open(kubelet, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        start = binary.find(first_field)
        assert start >= 0, f"{kubelet} holds no plain descriptor of {name}: it must be 1.34 or later"
        end = binary.find(_LAST_FIELD, start) + len(_LAST_FIELD)
        return descriptor_pb2.FileDescriptorProto.FromString(binary[start:end])


def services(file):
    """A FileDescriptorProto's services by name, in a pool of their own, so that no names clash."""
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).services_by_name
