"""A stand-in for `nvidia-ctk cdi generate`, which lists what the driver has at that moment."""

import argparse
import contextlib
import json
from pathlib import Path

import pynvml

parser = argparse.ArgumentParser()
parser.add_argument("group", choices=["cdi"])
parser.add_argument("command", choices=["generate"])
parser.add_argument("--vendor", default="nvidia.com")
parser.add_argument("--class", dest="kind", default="gpu")
parser.add_argument("--device-name-strategy", choices=["uuid"])
parser.add_argument("--output", type=Path, required=True)
options = parser.parse_args()

pynvml.nvmlInit()
names = ["all"]
for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(pynvml.NVMLError_NotFound):
            names.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)))
devices = [{"name": name, "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0"}]}} for name in names]
options.output.parent.mkdir(exist_ok=True)
options.output.write_text(
    json.dumps({"cdiVersion": "0.5.0", "kind": f"{options.vendor}/{options.kind}", "devices": devices})
)
