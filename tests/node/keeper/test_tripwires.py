"""A tripwire kills its process group when it is tripped, and never once it has been disarmed."""

import signal
import subprocess

from hirsel.node.keeper.tripwires import Tripwires


def test_only_the_groups_that_are_still_guarded_are_killed():
    first, second = Tripwires(), Tripwires()
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as spared,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as moved,
    ):
        first.add(spared.pid)
        second.add(moved.pid)
        first.take_over(second)
        assert (set(first.groups), set(second.groups)) == ({spared.pid, moved.pid}, set())

        first.disarm([spared.pid])
        first.trip()

        assert moved.wait(30) == -signal.SIGKILL
    assert spared.returncode == 0
