"""With its parent folder on PYTHONPATH, this makes PyTorch for the CPU pass for a build for CUDA.

Tensors stay on the CPU, and gloo stands in for NCCL. `torch.empty` takes its memory from the stand-in libcuda
and obeys `per_process_memory_fraction`. These variables change that:

    FAKE_TORCH_TOTAL      the bytes of a card, of which the cap is a fraction
    FAKE_TORCH_OVERHEAD   the bytes that it takes outside its cap, beyond the context
    FAKE_TORCH_FAULTS     any of `no-reduce` and `no-restore`
"""

import importlib
import os
import re
import sys
from pathlib import Path

from hirsel.selftest.programs.libcuda import Driver

sys.path.remove(str(Path(__file__).parents[1]))
_this_module = sys.modules.pop("torch")
torch = importlib.import_module("torch")
dist = importlib.import_module("torch.distributed")

_FAULTS = os.environ.get("FAKE_TORCH_FAULTS", "").split()
_driver, _reserved = Driver(), 0


def _on_the_cpu(function):
    return lambda *arguments, device=None, **options: function(*arguments, **options)


def _set_device(device):
    _driver.open_context(_driver.device(device.index))
    if overhead := int(os.environ.get("FAKE_TORCH_OVERHEAD", "0")):
        _driver.allocate(overhead)


def _empty(*size, device=None, real=torch.empty, **options):
    global _reserved
    if getattr(device, "type", None) != "cuda":
        return real(*size, device=device, **options)
    fraction = re.search(r"per_process_memory_fraction:([0-9.]+)", os.environ["PYTORCH_CUDA_ALLOC_CONF"])[1]
    if _reserved + size[0] > float(fraction) * int(os.environ["FAKE_TORCH_TOTAL"]):
        raise torch.cuda.OutOfMemoryError("over the cap")
    _driver.allocate(size[0])
    _reserved += size[0]
    return real(0)


def _init_process_group(backend, real=dist.init_process_group, **options):
    assert backend == "nccl"
    real("gloo", **options)


for _name in ("ones", "zeros", "full", "rand"):
    setattr(torch, _name, _on_the_cpu(getattr(torch, _name)))
torch.empty, torch.cuda.set_device, torch.cuda.memory_reserved = _empty, _set_device, lambda _: _reserved
dist.is_nccl_available, dist.init_process_group = lambda: True, _init_process_group
if "no-reduce" in _FAULTS:
    dist.all_reduce = lambda _: dist.barrier()
if "no-restore" in _FAULTS:
    torch.default_generator = torch.Generator()  # so a checkpoint holds a generator that nothing draws from
