"""The words of the pool as typed values. Nothing here does I/O."""
