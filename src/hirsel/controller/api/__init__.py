"""The HTTP API. `hirsel.controller.contract` describes its routes."""
