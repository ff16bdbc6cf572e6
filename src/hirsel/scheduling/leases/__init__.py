"""These modules grant and release the leases of guests, pods and other holders that are not jobs."""
