"""Notifications tell users of their jobs, and administrators of their machines, through Apprise."""
