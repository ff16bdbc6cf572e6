"""This package is the `hirsel` command. Each group of commands is a module, loaded only when it is used."""

import gc

# A command spends its short life on imports and on answers, which leave no garbage for the collector to find.
gc.set_threshold(50_000)
