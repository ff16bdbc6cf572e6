"""The keeper is the parent of every rank on a node. It outlives the agent, and imports no Dask."""
