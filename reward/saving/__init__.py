"""Saving a configured reward, and loading it from a directory, a run or a server."""
