"""This module tells someone who writes Slurm's flags on Hirsel's commands what Hirsel's own are."""

from __future__ import annotations

_OURS = {
    "--gres -G --gpus --gpus-per-node --gpus-per-task": "--gpu 2, for each rank, and --gpu-model a100",
    "-c --cpus-per-task --cpus-per-gpu --mincpus": "--cpus N, for each rank",
    "--mem-per-cpu --mem-per-gpu": "--mem 16GB, for each rank",
    "--ntasks": "-n N",
    "-N": "--nodes N",
    "--ntasks-per-node --tasks-per-node --ntasks-per-gpu": "-n for the ranks of all nodes, with --nodes N",
    "-t": "--time 90m",
    "-J --job-name": "--name NAME",
    "-a": "--array 0-9",
    "-o": "--output FILE",
    "-e": "--error FILE",
    "-D --chdir": "--cwd FOLDER",
    "-b": "--begin TIME",
    "-d --dependency": "--after ID for its success, or --after-any ID",
    "-p --partition -C --constraint": "--on LABEL=VALUE, or --gpu-model a100",
    "-w --nodelist -F --nodefile": "--on NODE",
    "-x": "--exclude NODE",
    "--exclusive": "--cpus and --gpu, for all that a node has",
    "--nice --qos": "--priority N, or --preemptible",
    "--mail-user --mail-type": "--notify URL, with --notify-on EVENTS",
    "--export --get-user-env": "--env NAME=VALUE, or --clean-env",
    "--container --container-image": "--image REF",
    "--container-mounts": "--mount HOST:INSIDE",
    "--pty": "`hirsel shell`",
    "--wrap": "sh -c '...' as the command",
    "-W --wait": "`hirsel run`, or `hirsel wait ID`",
    "-H --hold": "`hirsel hold ID`",
}
_NEEDLESS = {
    "-A --account --wckey": "Hirsel counts use by user, so leave it out",
    "--requeue": "a job is requeued unless it has --no-requeue, so leave it out",
    "--parsable": "`hirsel submit` prints the id alone, so leave it out",
    "--open-mode": "--output always appends, so leave it out",
}


def advice_for(flag: str) -> str | None:
    """Say what to write in place of a flag, if it is one of Slurm's."""
    from hirsel.slurm_commands.sbatch import FLAGS

    table = {flags: f"here, write {ours}" for flags, ours in _OURS.items()} | _NEEDLESS
    advice = next((text for flags, text in table.items() if flag in flags.split()), None)
    if advice is None and flag.removeprefix("--") not in FLAGS.long:
        return None
    return (
        f"{flag} is Slurm's flag; {advice or 'Hirsel has none like it'}\n"
        "`hirsel slurm sbatch` and `hirsel slurm srun` take Slurm's own flags."
    )
