"""The steward makes a node's cards and guests agree with its leases, and reads them.

`steward` works in rounds. `cutter` makes MIG instances, `lender` carries out loans, `watch` lists the
guests, and `journal` is what they must remember through a crash or a reboot.
"""

from hirsel.node.reconciler.loop import DeviceReconciler

__all__ = ["DeviceReconciler"]
