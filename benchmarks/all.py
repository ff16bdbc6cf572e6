"""Runs every benchmark beside its peer, and prints one table.

A NAME is a file of this folder, as `job_rate`, or one benchmark in it, as `job_rate.array`. A missed target
is a result, so only a crash makes the exit status other than 0.
"""

import os
import subprocess
import sys
from pathlib import Path

from bench import CRASHED, arguments, begin_table, no_row, on_interrupt

FILES = (
    "job_rate",
    "output",
    "executor",
    "snapshots",
    "containers",
    "one_machine",
    "installs",
    "large_store",
    "backup",
    "long_queue",
    "reservations",
    "scattered_array",
    "cancelling",
    "watching",
    "listing",
    "sweeps",
    "dashboard",
    "many_machines",
    "large_pool",
    "allocation",
    "slurm_commands",
    "checkpoints",
    "recovery",
    "device_plugin",
    "gpu_auto",
    "mig",
    "packing",
)


def words_for(file: str, names: list[str], traces: str | None) -> list[str] | None:
    """What to tell that file, or `None` if nothing in it was asked for."""
    own = [name.partition(".")[2] for name in names if name.partition(".")[0] == file]
    if names and not own:
        return None
    return [traces or ""] * (file == "packing") + (own if all(own) else [])


def main() -> int:
    parser = arguments()
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(FILES)}; by default all")
    parser.add_argument("--traces", metavar="FOLDER", help="the traces that `packing` replays")
    options = parser.parse_intermixed_args()
    if unknown := {name.partition(".")[0] for name in options.names}.difference(FILES):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(FILES)}")
    flags = ["--rows-only", *["--quick"] * options.quick, *["--times"] * options.times]
    if not options.rows_only:
        begin_table()
    files, failed = list(FILES), False
    on_interrupt(files.clear)
    for file in files:
        if (words := words_for(file, options.names, options.traces)) is None:
            continue
        script = Path(__file__).with_name(f"{file}.py")
        status = subprocess.run([sys.executable, script, *words, *flags], stdin=subprocess.DEVNULL).returncode
        if status not in (os.EX_OK, CRASHED):
            no_row(file, "crashed", f"it ended with status {status}; standard error says why")
        failed |= status != os.EX_OK
    return failed


if __name__ == "__main__":
    sys.exit(main())
