"""A keeper outlives upgrades, and its revision tells the pool what it can do."""

KEEPER_REVISION = 1
"""Every release that changes what a keeper does raises this, so that running keepers are replaced."""
SIGNALS_REVISION = 1
"""From this revision on, a node knows `--signal` and `hirsel signal`."""
IMAGES_REVISION = 1
"""From this revision on, a keeper knows `--image`."""
OUTPUT_REVISION = 1
"""From this revision on, output goes through the keeper, and a node knows the orders about its disks."""
COPIES_REVISION = 1
"""From this revision on, a node takes copies of checkpoints from other nodes."""
SWEEP_REVISION = 1
"""From this revision on, a keeper knows `--grid`, `--each-row` and HIRSEL_RESULTS."""
CHANNELS_REVISION = 1
"""From this revision on, a node knows channels, on which `hirsel exec`, `--port` and steps stand."""
SNAPSHOT_REVISION = 1
"""From this revision on, a node knows `--snapshot` and `--clean-env`."""
BATCH_REVISION = 1
"""From this revision on, a node runs the batch jobs of `sbatch`."""
