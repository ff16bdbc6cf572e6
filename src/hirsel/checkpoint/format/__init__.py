"""What a checkpoint looks like on disk. No I/O."""
