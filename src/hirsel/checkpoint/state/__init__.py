"""The program's own objects: reading them for a save, and changing them on a resume."""
