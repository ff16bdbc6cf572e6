"""These modules list a project's files, describe them by content, and write them out again."""
