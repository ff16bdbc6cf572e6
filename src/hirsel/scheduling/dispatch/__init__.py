"""These modules make one scheduling pass over the queue, and start what it places."""
