"""These variables tell a process its place under some launcher, and would mislead whatever it starts."""

import re

STEP_VARIABLES = re.compile(
    rb"SLURM_(STEP\w*|PROCID|LOCALID|NODEID|GTIDS|NTASKS\w*|NPROCS|TASKS?_\w+|SRUN_\w+|LAUNCH_NODE_IPADDR"
    rb"|(CPU|MEM)_BIND\w*|DISTRIBUTION|PTY_\w+|PMIX?_\w+|MPI_TYPE|TOPOLOGY_\w+|UMASK|JOBID|NODELIST|NNODES)"
    rb"|PRTE_LAUNCHED|PMI_\w+|PMIX_(?!MCA_|PREFIX)\w+|OMPI_COMM_WORLD_\w+"
)
