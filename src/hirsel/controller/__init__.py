"""The controller: it stores what the scheduling core decides, orders the agents, and answers clients."""
