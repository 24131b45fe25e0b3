"""One module for each command, holding a click `command`. They parse and print; others do the work.

A command that returns an int sets the exit code. Modules whose names start with `_` are shared parts.
"""
