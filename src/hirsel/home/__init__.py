"""A home is the folder that holds all of a pool's state and logs. Clients and daemons both read it."""
