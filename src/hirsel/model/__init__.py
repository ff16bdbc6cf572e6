"""These modules hold the pool's typed values, options, messages and routes. Nothing here does I/O."""
