"""These modules run a pool inside Slurm allocations, and answer for it between them."""
