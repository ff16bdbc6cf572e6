"""A process of the release before may still start this module, so it runs the one that replaced it."""

import runpy

if __name__ == "__main__":
    runpy.run_module("hirsel.dvm.rank_wrapper", run_name="__main__", alter_sys=True)
