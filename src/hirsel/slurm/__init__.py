"""What Slurm gave this process, and when it will take it away."""
