"""This package is the `hirsel` command. Each group of commands is a module, loaded only when it is used."""
