"""`python -m soak`, as root in tests/: a soak of any length."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from soak.figures import figures
from soak.judge import judge
from soak.plan import plan
from soak.runner import Soak


def main():
    parser = argparse.ArgumentParser(prog="python -m soak")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--gap", type=float, default=1.2, help="mean seconds between two faults")
    parser.add_argument("--shared", action="store_true", help="use a shared pool with three users")
    options = parser.parse_args()
    folder, began = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp")), time.monotonic()
    print(f"the record and the logs are in {folder}, which is kept if a check fails", flush=True)
    soak = Soak(folder, options.seed, shared=options.shared)
    evidence = soak.run(faults := plan(options.faults, options.seed, options.gap))
    for name, value in (
        figures(evidence, soak.struck)
        | {"retried after losing their keepers": soak.retried, "seconds": round(time.monotonic() - began)}
    ).items():
        print(f"{name}: {value}")
    for check, found in (complaints := judge(evidence)).items():
        print(f"FAILED {check}, {len(found)} times:", *found[:10], sep="\n  ")
    if spared := [fault.kind for fault in faults if fault not in soak.struck]:
        print("FAILED to find a victim for:", *spared, sep="\n  ")
    if complaints or spared:
        return 1
    shutil.rmtree(folder)
    print("every check passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
