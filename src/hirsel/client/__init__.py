"""The Python API. Every command pays for what this imports, so it keeps to the standard library."""
