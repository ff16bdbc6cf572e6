"""These programs are the self-test's jobs. `jobs` in the package above describes how they report."""
