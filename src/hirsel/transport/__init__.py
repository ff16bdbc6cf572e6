"""Dask `distributed`, set up as the pool's engine. Controller and agents both stand on it."""
