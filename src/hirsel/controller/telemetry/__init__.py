"""These modules hold recent readings of cards and pods, in memory only."""
