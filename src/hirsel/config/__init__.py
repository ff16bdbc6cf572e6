"""This package reads the files that people write: the TOML config, and lists of lines."""
