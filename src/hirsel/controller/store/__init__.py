"""These modules keep the pool on disk, in SQLite."""
