"""This package finds what Slurm gave this process, and when it will take that away."""
