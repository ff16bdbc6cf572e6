"""This package runs the ranks of jobs with `--image`."""
