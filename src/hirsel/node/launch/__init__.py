"""These modules work out what a rank is started with, for the agent to send to the keeper."""
