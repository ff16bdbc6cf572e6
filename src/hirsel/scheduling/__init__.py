"""The pool's decisions: events in, orders out. Nothing here does I/O or reads a clock."""
