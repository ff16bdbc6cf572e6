"""`sacctmgr` lists no accounts, since a pool takes any. Snakemake asks it before it passes one on."""

from __future__ import annotations

from hirsel.slurm_commands.errors import SlurmError, note

NO_ACCOUNTS = "a pool keeps no list of accounts or QOS, and accepts any"


def main(argv: list[str]) -> int:
    verb = next((word.lower() for word in argv if not word.startswith("-")), "list")
    if verb not in ("list", "show"):
        raise SlurmError(f"{verb} is not supported: {NO_ACCOUNTS}; `hirsel quota` limits a user")
    note(NO_ACCOUNTS)
    return 0
