"""From the state to a committed checkpoint: plan, stage, write, copy, commit."""
