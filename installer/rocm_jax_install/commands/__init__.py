"""One module for each command. They parse and print; the work is done elsewhere."""
