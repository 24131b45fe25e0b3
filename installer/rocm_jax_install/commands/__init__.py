"""One module for each command, holding a click `command`. They parse and print; the work is done elsewhere.

Modules whose names start with an underscore are shared parts. A command that returns an int sets the exit code.
"""
