"""This package is `hirsel doctor --run`, the self-test that tries a machine by running real jobs on it.

`runner` runs the checks in `job_checks`, `card_checks` and `torch_checks`. They submit the scripts in
`programs` through `jobs`, to the pool that `pools` chooses. `placement` and `verdicts` decide, with no I/O.
"""
