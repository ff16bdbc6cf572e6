"""These modules read and delete a node's logs and checkpoints for the controller."""
