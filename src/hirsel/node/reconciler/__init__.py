"""The device reconciler makes a node's cards and guests agree with its leases, and reads them.

`loop` works in rounds. `mig` makes MIG instances, `leases` carries out external leases, `guests` lists the
guests, and `journal` is what they must remember through a crash or a reboot.
"""

from hirsel.node.reconciler.loop import DeviceReconciler

__all__ = ["DeviceReconciler"]
