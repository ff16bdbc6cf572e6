"""These are the limits on what the pool accepts. Each is far above real use, and is refused by name."""

MAX_ARRAY_LENGTH = 10_000_000
MAX_ARRAY_RANGES = 100_000
"""This counts the separate ranges in one --array."""
MAX_REQUEST_BYTES = 256 * 2**20
MAX_REQUEST_VALUES = 500_000
"""This counts the objects, lists, keys and items in a request's JSON, besides the lines of an array."""
MAX_COMMAND_BYTES = 2 * 2**20
"""Arguments and environment together: what Linux allows by default."""
MAX_LINE_BYTES = 2**17 - 1
"""One line of --each-line: what Linux allows in one argument."""
MAX_PARAMETERS = 1_000
"""This counts the names of --grid and the columns of --each-row."""
MAX_GRID_RANGES = 1_000
"""This counts the ranges among the values of one --grid."""
MAX_ROWS = 400_000
MAX_ROWS_BYTES = 64 * 2**20
"""This is the size of the file of --each-row."""
MAX_RESULTS = 1_000
"""This counts the names that one task reports."""
MAX_RESULT_NAME = 128
"""A parameter's name has this limit too."""
MAX_RESULT_TEXT = 1_000
MAX_RESULTS_SIZE = 100_000
"""This counts the characters in one task's names and last values. A number counts as eight."""
MAX_RESULTS_RATE = 4 * 2**20
"""This is how many bytes of one rank's reports are read in a second."""
MAX_SCRIPT_BYTES = 4 * 2**20
"""A batch script: what Slurm allows by default."""
MAX_CONFIG_BYTES = 2**20
MAX_NAME_LENGTH = 256
MAX_ANNOTATIONS_LENGTH = 2**16
"""The characters in the keys and values of one job's annotations."""
MAX_LIST_LENGTH = 10_000
"""Dependencies, models or nodes named by one job."""
MAX_RANKS = 10_000
MAX_RETRIES = 1_000
MAX_REQUEUES = 100
"""Faults of the pool that one task survives; past that, the task is likely their cause."""
MAX_REQUEUED_ATTEMPTS = 10_000
"""A task that has had this many attempts cannot be requeued on request, as its record holds them all."""
MAX_TASK_DEPENDENCIES = 20_000
"""This counts the tasks of an array, times the arrays that it follows task by task."""
MAX_HELD_TASKS = 10_000
"""This counts the tasks of one array that are held one by one."""
MAX_KEEPER_LOSSES = 5
"""Attempts of one task in a row that lose their keeper early; at that count, it is taken to be the cause."""
MAX_ENLARGEMENTS = 3
"""Times that one task with --gpu auto runs again with a larger share."""
MAX_PROGRAMS = 200
"""Programs of one user that --gpu auto remembers. The least recently run is forgotten first."""
MAX_PROGRAM_RUNS = 64
MAX_PRIORITY = 1_000_000_000
MAX_OFFERINGS = 1_000
"""This counts only named offerings."""
MAX_OFFERING_COUNT = 256
"""Slices that one holder gets by an offering, and times that one lease takes it."""
MAX_LOANS = 4_096
"""This counts the external leases on one node."""
MAX_TOKENS = 100
"""This counts the tokens of one user."""
MAX_PAGE_LENGTH = 200
"""Nodes in one overview, or jobs in one search."""
MAX_PAGE_OFFSET = 1_000_000
MAX_SHARD_READ = 4 * 2**20
MAX_SNAPSHOT_BYTES = 2**30
MAX_SNAPSHOT_PATHS = 200_000
MAX_SNAPSHOT_DEPTH = 100
MAX_MANIFEST_BYTES = 64 * 2**20
