"""This package holds what runs on every node: the agent, the keeper and the probe."""
