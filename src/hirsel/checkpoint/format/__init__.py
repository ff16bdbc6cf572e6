"""What a checkpoint looks like on disk, as `docs/checkpoint-format.md` describes it. No I/O."""
