"""These are Slurm's user commands, as clients of a pool. Each is a module with a `main`."""

COMMANDS = (
    *("sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "sinfo", "scontrol"),
    *("sacctmgr", "sshare"),
)
VERSION = "slurm 22.05.8"
"""The release whose behaviour the commands follow. Programs parse this to learn which flags they may use."""
