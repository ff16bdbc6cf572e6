"""These modules choose the nodes and cards for a request."""
