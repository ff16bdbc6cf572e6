"""This script holds the jobs that use PyTorch. Its argument names the one to run.

The user's own Python runs it by its path. That Python may be older than Hirsel's and may lack Hirsel, so only
`checkpoint` imports from the package.
"""

from __future__ import annotations

import datetime
import hashlib
import importlib.util
import json
import os
import runpy
import signal
import sys
from typing import Any

_CHUNK_BYTES = 32 * 2**20
_LONGEST_LIFE = 600


def report(step: str, **facts: object) -> None:
    print(json.dumps({"step": step, **facts}), flush=True)


def describe() -> None:
    """Print this Python's PyTorch, if it has one. Importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        build = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
        facts = {"python": sys.executable, "version": build["__version__"], "cuda": build.get("cuda")}
        print(json.dumps({**facts, "has_hirsel": importlib.util.find_spec("hirsel") is not None}))


def _own_device() -> Any:
    import torch

    device = torch.device(os.environ["HIRSEL_DEVICE"])
    torch.cuda.set_device(device)
    return device


def cap() -> None:
    """When told to, allocate until PyTorch refuses or the share is passed. Then hold the memory."""
    report("variables", capped="per_process_memory_fraction" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""))
    if not sys.stdin.readline():
        return
    import torch

    device, share, refused = _own_device(), int(os.environ["HIRSEL_GPU_MEMORY"]), False
    held = [torch.ones(512, 512, device=device)]
    (held[0] @ held[0]).sum().item()  # this loads cuBLAS, whose kernels lie outside the cap
    try:
        while torch.cuda.memory_reserved(device) <= share:
            held.append(torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device=device))
    except torch.cuda.OutOfMemoryError:
        refused = True
    report("filled", refused=refused, reserved_bytes=torch.cuda.memory_reserved(device))
    sys.stdin.read()


def checkpoint() -> None:
    """The first attempt saves and crashes, and the second resumes."""
    import torch

    from hirsel.checkpoint import Checkpointer

    device, attempt = _own_device(), int(os.environ["HIRSEL_ATTEMPT"])
    torch.manual_seed(attempt)
    tensors = {
        str(kind): torch.zeros(256, 512, dtype=kind, device=device) for kind in (torch.float32, torch.half)
    }

    def digest() -> str:
        """The next random numbers show whether the card's generator was restored too."""
        values = [
            tensor.flatten()[::61].tolist() for tensor in (*tensors.values(), torch.rand(256, device=device))
        ]
        return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

    with Checkpointer({"tensors": tensors}, every=2, comm=False) as checkpoints:
        if attempt > 1:
            resumed = checkpoints.maybe_resume()
            report("resumed", steps=resumed.step if resumed else 0, digest=digest())
            return
        for step in checkpoints.steps(3):
            if step == 2:
                checkpoints.wait()
                report("saved", steps=step, digest=digest())
                os._exit(1)
            for tensor in tensors.values():
                tensor += torch.rand_like(tensor)


def nccl() -> None:
    """Add up the ranks' tensors, each of which is filled with its rank's number plus one."""
    import torch
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_nccl_available()):
        report("reduced", available=False)
        return
    device = _own_device()
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=60))
    tensor = torch.full((2**20,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(tensor)
    report("reduced", available=True, values=sorted({tensor.min().item(), tensor.max().item()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    signal.alarm(_LONGEST_LIFE)
    {job.__name__: job for job in (describe, cap, checkpoint, nccl)}[sys.argv[1]]()
