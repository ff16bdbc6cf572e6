"""These modules decide which jobs are admitted, in which order they go, and which make way."""
