"""These modules account for what each node has, what is allocated, and what is free."""
