"""The threads that clients start in the background."""

import signal

from hirsel.home.threads import in_background


def blocked():
    return signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_background_thread_blocks_signals_and_its_starter_goes_on_taking_them():
    before, seen = blocked(), []

    in_background(lambda into: into.extend(blocked()), seen).join()

    assert {signal.SIGINT, signal.SIGTERM, signal.SIGWINCH} <= set(seen)
    assert blocked() == before
