"""These modules hold what Slurm's commands and the nodes must agree on: ids, names and variables."""
