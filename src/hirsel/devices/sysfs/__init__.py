"""These monitors read the cards that serve guests, which the kernel shows in sysfs."""
