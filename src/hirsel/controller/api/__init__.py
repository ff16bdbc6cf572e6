"""The HTTP API. `docs/api.md` lists its routes."""
