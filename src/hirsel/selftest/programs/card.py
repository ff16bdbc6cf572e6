"""This program uses the job's card through libcuda. It runs its arguments as commands, or else its input.

The commands are `identify`, `open` and `allocate BYTES`, in that order.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from hirsel.selftest.programs.libcuda import CudaError, Driver
from hirsel.selftest.programs.protocol import limit_lifetime, report


def serve(lines: Iterable[str]) -> None:
    for command, *arguments in map(str.split, lines):
        if command == "identify":
            driver = Driver()
            device = driver.device(int(os.environ["HIRSEL_DEVICE"].removeprefix("cuda:")))
            report(
                command,
                pid=os.getpid(),
                rank=int(os.environ.get("RANK", "0")),
                visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
                count=driver.count(),
                uuid=driver.uuid(device),
                mig_aware=driver.mig_aware,
            )
        elif command == "open":
            driver.open_context(device)
            report(command)
        elif command == "allocate":
            driver.allocate(int(arguments[0]))
            report(command)


if __name__ == "__main__":
    limit_lifetime()
    try:
        serve(sys.argv[1:] or sys.stdin)
    except CudaError as error:
        report("error", text=str(error))
        sys.exit(1)
