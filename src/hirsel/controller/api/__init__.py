"""The HTTP API. `hirsel.controller.api.schema` describes its routes."""
