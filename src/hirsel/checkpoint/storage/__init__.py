"""This package holds the library's folders, files, locks and buffers."""
