"""These modules describe what a user submits, and check it."""
