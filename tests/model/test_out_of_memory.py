import pytest

from hirsel.model.gpus.out_of_memory import out_of_gpu_memory

TORCH = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity"
TENSOR = "OOM when allocating tensor with shape[64,512] and type float on /job:localhost/replica:0/task:0/"
BFC = "Allocator (GPU_0_bfc) ran out of memory trying to allocate 3.37GiB "


@pytest.mark.parametrize(
    "text",
    [
        TORCH,
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 15.78 GiB total capacity",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Cuda failure 2 'out of memory'",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 6291456 bytes.",
        "ValueError: RESOURCE_EXHAUSTED: Failed to allocate request for 2.99GiB (3206250496B) on device",
        TENSOR + "device:GPU:0 by allocator GPU_0_bfc",
        BFC + "(rounded to 3618701312)requested by op",
        "Out of memory allocating 1,024 bytes (allocated so far: 512 bytes, limit set to: 1,000 bytes).",
        "cuMemAlloc_v2 returned CUDA_ERROR_OUT_OF_MEMORY (2)",
        f"{TORCH}\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n{'=' * 60}",
        f"{TORCH}\n\nDuring handling of the above exception, another exception occurred:\n\nKeyError: 'a'",
    ],
)
def test_evidence(text):
    assert out_of_gpu_memory(f"Traceback (most recent call last):\n{text}\n".encode())


@pytest.mark.parametrize(
    "text",
    [
        "MemoryError",
        "fatal: out of memory",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000 bytes.",
        "RESOURCE_EXHAUSTED: Out of memory allocating 8000 bytes.",
        "RESOURCE_EXHAUSTED: Quota exceeded",
        TENSOR + "device:CPU:0 by allocator cpu",
        BFC + "with freed_by_count=0. The caller indicates that this is not a failure",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        f"{TORCH}; halving the batch\nTraceback (most recent call last):\n  ...\nKeyError: 'loss'",
    ],
)
def test_other_crashes(text):
    assert out_of_gpu_memory(text.encode()) is None


def test_the_words_are_short_and_plain():
    assert out_of_gpu_memory(TORCH.encode()) == "CUDA out of memory. Tried to allocate 2.00 GiB"
    assert out_of_gpu_memory(b"CUDA out of memory\x1b\xff" + b"!" * 1000) == "CUDA out of memory" + "!" * 100
