"""These types describe the API's JSON. The OpenAPI document is made from them, docstrings included."""
