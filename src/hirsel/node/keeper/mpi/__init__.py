"""This package is the keeper's part in MPI. It starts MPI ranks like any others; a DVM only wires them."""
