"""Folders, files, locks and buffers."""
