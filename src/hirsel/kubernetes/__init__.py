"""The Kubernetes device plugin.

`resources`, `slots`, `shelf` and `allocation` decide, with no I/O. `supply` leases from the pool, `pods` asks
the kubelet who holds what, `endpoint` serves one resource in the words of `protocol`, and `plugin` runs them.
"""
