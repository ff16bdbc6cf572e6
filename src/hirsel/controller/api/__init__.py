"""The HTTP API. `hirsel.model.routes` declares its routes, and this package holds their handlers."""
