"""These modules accept connections: the links of agents, and clients that use TLS."""
