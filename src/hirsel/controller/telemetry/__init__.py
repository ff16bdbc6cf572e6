"""These modules hold what nodes report and the store does not keep: readings, and their clocks' offsets."""
