"""`--gpu auto` in a real pool, on the stand-in drivers."""

import json

from hirsel.model.units import GIB
from rigs.libcuda import FakeCuda
from rigs.pools import PYTHON, eventually

TRAIN = """
import ctypes, os, pathlib, sys, time

size, gate = int(sys.argv[1]) * 2**30, pathlib.Path(sys.argv[2])
cap = int(os.environ.get("HIRSEL_GPU_CAP", 2**60))
if sys.argv[3:] == ["capped"]:  # as JAX is
    if size > cap:
        print("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.", file=sys.stderr)
        sys.exit("\\n".join(f"Buffer {at}: 1.00MiB" for at in range(1000)))
    size = size if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false" else cap
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_ulonglong()), ctypes.c_size_t(size))
while not gate.exists():
    time.sleep(0.05)
"""


def test_a_sweep_fills_the_card_and_larger_tasks_still_succeed(new_home, nvml, tmp_path):
    cards = [nvml.add_card(total_bytes=41 * GIB, reserved_bytes=GIB)]
    (script := tmp_path / "train.py").write_text(TRAIN)

    def submit(gibibytes, gate, *words, options=("--gpu", "auto")):
        return home.submit(
            *options, "--cpus", "0.1", PYTHON, "-S", script, gibibytes, tmp_path / gate, *words
        )

    def measured(job, gibibytes, attempt=1):
        def peak():
            view = home.show(job)
            return view["attempt"] == attempt and (view["usage"] or {}).get("peak_gpu_memory_bytes")

        eventually(lambda: (peak() or 0) >= gibibytes * GIB)

    with FakeCuda(tmp_path, nvml, cards) as cuda:
        home = new_home(env=cuda.env | {"CUDA_VISIBLE_DEVICES": None})
        home.configure('[node]\nprobe_every = "0.1s"\noverrun_after = "0.3s"\nlibvirt = "none"\n')
        sweep = submit("4", "sweep{index}", "capped", options=("--gpu", "auto", "--array", "0-5"))
        measured(f"{sweep}.0", 4)
        assert home.show(f"{sweep}.0")["usage"]["gpu_memory_bytes"] > 20 * GIB
        (tmp_path / "sweep0").touch()
        eventually(lambda: len(cuda.holders()) == 5)
        assert "6.8 GiB: learnt from 1 " in home.hirsel("show", f"{sweep}.5").stdout
        for index in range(6):
            (tmp_path / f"sweep{index}").touch()
        assert home.ended(sweep)["state"] == "succeeded"

        home.hirsel("down")
        for gate, gibibytes, evidence in (
            ("capped", 8, "RESOURCE_EXHAUSTED"),
            ("uncapped", 16, "stayed over"),
        ):
            job = submit(str(gibibytes), gate, gate)
            measured(job, gibibytes, attempt=2)
            (tmp_path / gate).touch()
            done = home.ended(job)
            assert done["state"] == "succeeded" and evidence in done["attempts"][0]["reason"], json.dumps(
                done
            )
            assert done["auto_share"]["program"] == str(script)

        fixed = submit("2", "fixed", options=("--gpu", "20GB"))
        measured(fixed, 2)
        (tmp_path / "fixed").touch()
        home.ended(fixed)
        assert "--gpu 4GB would have done, in place of 20 GiB" in home.hirsel("show", fixed).stdout
