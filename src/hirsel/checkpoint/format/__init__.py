"""This package defines a checkpoint's format on disk. It does no I/O."""
