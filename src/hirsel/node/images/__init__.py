"""This package finds container runtimes, and fetches images for them."""
