"""These modules hold the scheduler's memory, and the events and orders that pass through it."""
