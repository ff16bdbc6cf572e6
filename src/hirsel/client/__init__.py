"""This package is the Python API. Every command pays for its imports, so it keeps to the standard library."""
