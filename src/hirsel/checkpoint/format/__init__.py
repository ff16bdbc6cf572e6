"""What a checkpoint looks like on disk, as `docs/reference.md` describes it. No I/O."""
