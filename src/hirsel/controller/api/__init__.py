"""The HTTP API. `docs/reference.md` lists its routes."""
