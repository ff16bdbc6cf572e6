"""Hirsel turns the GPU machines that you already have into one pool."""

__version__ = "0.1.0"
