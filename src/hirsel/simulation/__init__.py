"""These modules replay a trace through the real scheduler, with no processes and a simulated clock."""
