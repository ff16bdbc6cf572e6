"""Replays a trace of jobs through the real scheduler, with no processes and a simulated clock."""
