"""This package is the Kubernetes device plugin.

`resources`, `slots`, `inventory` and `allocation` decide, with no I/O. `reconciler` leases from the pool,
`pods` asks the kubelet who holds what, `endpoint` serves one resource with the messages of `protocol`, and
`plugin` runs them.
"""
