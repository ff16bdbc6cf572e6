"""The `hirsel` command: one module for each group of commands, loaded only when one of them is used."""
