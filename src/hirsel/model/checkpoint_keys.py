"""An attempt proves with a key that it may read its checkpoints on other nodes."""

FRESH = "fresh-"
"""A key begins with this if no other node can hold any yet. The attempt then starts without asking."""
