from rigs.mpi import mpi_program  # noqa: F401
from rigs.slurm import slurm  # noqa: F401
