"""Takes GIB of the card, says how that went, and keeps it until the file GATE exists."""

import os
import sys
import time

import torch

gib, gate = float(sys.argv[1]), sys.argv[2]
try:
    held = torch.ones(int(gib * 2**30), dtype=torch.uint8, device=os.environ.get("HIRSEL_DEVICE", "cuda"))
except torch.OutOfMemoryError:
    sys.exit("out of memory")
print(f"holding GPU-{torch.cuda.get_device_properties(held.device).uuid}", flush=True)
while not os.path.exists(gate):
    time.sleep(0.05)
