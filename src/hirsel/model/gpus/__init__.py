"""These modules describe cards, their partitions and their memory caps."""
