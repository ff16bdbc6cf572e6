"""These modules read, write and delete a node's logs, checkpoints and trees for the controller."""
