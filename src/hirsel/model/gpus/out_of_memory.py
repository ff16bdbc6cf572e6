"""This module finds evidence in a failed rank's output that it ran out of GPU memory.

Each pattern names the GPU or a library of it, since running out of the machine's RAM reads much the same.
"""

from __future__ import annotations

import re

SEARCHED_BYTES = 128 * 1024
"""So much of the end of each stream is searched. torchrun and XLA print long reports after the error."""

_MESSAGES = b"|".join(
    (
        # PyTorch's allocator, and the runtime's own error as PyTorch, llama.cpp and others pass it on
        rb"\b(?:CUDA|HIP|XPU) out of memory",
        rb"\b(?i:cuda|hip) (?:error|failure|runtime error)\b[^\n]{0,24}out of memory",
        rb"\btorch\.(?:cuda\.)?OutOfMemoryError\b",
        # XLA, under JAX. Its CPU backend says "Out of memory allocating N bytes" instead.
        rb"(?:RESOURCE_EXHAUSTED|Resource exhausted): [^\n]{0,200}?"
        rb"(?:Out of memory(?! allocating)|Failed to allocate request for)",
        # TensorFlow. Its allocator also warns "with freed_by_count" of shortages that are not failures.
        rb"OOM when allocating tensor"
        rb"(?![^\n]{0,300}?(?:device:CPU|allocator (?:cpu|mklcpu|gpu_host|cuda_host)))",
        rb"Allocator \(GPU_[0-9]+_bfc\) ran out of memory trying to allocate [^\n]{0,24}\(rounded to",
        # CuPy
        rb"\bcupy\.cuda\.memory\.OutOfMemoryError\b",
        rb"Out of memory allocating [0-9,]+ bytes \(allocated so far",
        # The driver, the runtime and NVIDIA's libraries
        rb"\b(?:CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory)\b",
        rb"\bcudaMalloc failed: out of memory",
        rb"\bCU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED\b|\bCUFFT_ALLOC_FAILED\b",
        rb"\bCUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED\b",
    )
)
_BUG = (
    rb"(?m)^(?:\[rank[0-9]+\]: )?(?:Assertion|Attribute|FileNotFound|Import|Index|Key|Memory|ModuleNotFound"
    rb"|Name|Type|Value|ZeroDivision)Error\b"
)
_CHAINED = rb"During handling of the above exception|The above exception was the direct cause"
_MOST_QUOTED = 120


def out_of_gpu_memory(output: bytes) -> str | None:
    """Return the words that say so, unless the program got over that and then died of an ordinary bug."""
    if not (found := list(re.finditer(_MESSAGES, output))):
        return None
    line, _, rest = output[found[-1].start() :].partition(b"\n")
    if (bug := re.search(_BUG, rest)) and not re.search(_CHAINED, rest[: bug.start()]):
        return None
    words = line[:_MOST_QUOTED].partition(b". GPU ")[0].partition(b" (GPU ")[0]
    return re.sub(rb"[^ -~]", b"", words).decode().rstrip(". ")
