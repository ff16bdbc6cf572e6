"""These modules run the DVMs that wire MPI jobs."""
