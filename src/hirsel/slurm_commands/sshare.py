"""`sshare` lists no accounts, since a pool takes any. Snakemake asks it when `sacctmgr` has named none."""

from __future__ import annotations

from hirsel.slurm_commands.errors import note
from hirsel.slurm_commands.sacctmgr import NO_ACCOUNTS


def main(argv: list[str]) -> int:
    note(f"{NO_ACCOUNTS}; `hirsel usage` says who has used what")
    return 0
