"""These modules turn the pool's jobs and nodes into what Slurm's reporting commands print."""
