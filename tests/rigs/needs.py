"""What a test needs of its machine: missing, it is a skip elsewhere and a failure in CI."""

import os

import pytest

slow = pytest.mark.skipif(not os.environ.get("HIRSEL_SLOW_TESTS"), reason="needs HIRSEL_SLOW_TESTS=1")
"""This marks a test that CI has no time for."""


def need(condition, reason):
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {reason}")
    pytest.skip(reason)


def need_root(purpose):
    need(os.geteuid() == 0, f"needs root {purpose}")
