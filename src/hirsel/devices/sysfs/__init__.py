"""Monitors of cards that serve guests, which the kernel shows in sysfs."""
