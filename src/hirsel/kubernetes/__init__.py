"""This package is the Kubernetes device plugin.

`resources`, `slots`, `inventory` and `allocation` decide, with no I/O. `reconciler` leases from the pool,
`pods` asks the kubelet who holds what, and `usage` finds what the pods use. `endpoint` registers one
resource, whose `service` answers with the messages of `protocol`. `plugin` runs them all.
"""
