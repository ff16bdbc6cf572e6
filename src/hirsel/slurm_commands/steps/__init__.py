"""This package is what `srun` does within a job: it asks for a step, starts its tasks, and follows them."""
