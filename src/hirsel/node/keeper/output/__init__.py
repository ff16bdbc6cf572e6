"""These modules carry ranks' output from their pipes to their logs and files."""
