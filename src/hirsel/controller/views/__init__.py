"""These modules turn the pool's state into the JSON that clients see."""
