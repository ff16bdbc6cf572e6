"""From the folders to the state: choose, read, verify, vote, and only then change anything."""
