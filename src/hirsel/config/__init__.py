"""This package reads the files that people write: the TOML config, CSV files and lists of lines."""
