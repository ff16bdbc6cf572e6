"""The HTTP API as types. Its OpenAPI document is made from them, and the tests hold every answer to them."""
