"""This package saves: it plans, stages, writes, copies and commits a checkpoint."""
