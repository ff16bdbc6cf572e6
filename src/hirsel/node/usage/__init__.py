"""This package measures the RAM and CPU that ranks use, and stops those that would take the node down."""
