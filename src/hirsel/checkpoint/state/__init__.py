"""This package reads the program's own objects for a save, and changes them on a resume."""
