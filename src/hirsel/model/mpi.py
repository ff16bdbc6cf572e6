"""This module has what controller and keeper both know of MPI: the placeholder, and what users are told."""

FORGOT_MPI = (
    "it uses MPI but was started without --mpi, so each rank that calls MPI is a world of one; add --mpi"
)
NEVER_JOINED = (
    "its ranks did not join one MPI world, so any that called MPI ran as a world of one; "
    "build it with Open MPI or MPICH, pass the PMIX_ and PMI_ variables on to it, or use --launcher"
)
WAITS_IN_INIT = (
    "its ranks wait in MPI_Init: see that every rank calls it, and that the nodes can reach each other; "
    "--stall-after limits this wait"
)

STEP_WAITS_IN_INIT = (
    "the tasks of a step wait in MPI_Init: see that every task calls it, "
    "and that the nodes can reach each other"
)
MPI_IS_OFF = (
    "--mpi is off in this shared pool, because PRRTE opens ports that authenticate nobody; "
    "an administrator who accepts that can set allow_mpi = true under [pool]"
)
OF_A_STEP = 0
"""The placeholders of a step's tasks have this in place of a ticket, and are known by their secret."""
PLACEHOLDER_FOLDER = "HIRSEL_PLACEHOLDERS"
_PLACEHOLDER = (
    f'trap "exit 0" USR1; cd "${PLACEHOLDER_FOLDER}" && '
    'echo "$1 $2 $PMIX_RANK $$" > arrivals && read -r _ < hold'
)


def how_to_get_prrte(command: str | None) -> str:
    """`command` installs the extra on the node that lacks it."""
    means = f" with `{command}`" if command else ""
    return f"install Hirsel's extra `mpi`{means}, or put Open MPI 5's `prte` on PATH"


def placeholder(ticket: int, secret: int) -> list[str]:
    """Return what a DVM starts for each rank. It tells the keeper where its variables are, and waits."""
    return ["/bin/sh", "-c", _PLACEHOLDER, "hirsel-placeholder", str(ticket), str(secret)]


def status_of_abort(code: int) -> int:
    """An exit status keeps only the low byte of `MPI_Abort`'s code, but must be 0 only for a code of 0."""
    return code % 256 or int(code != 0)
