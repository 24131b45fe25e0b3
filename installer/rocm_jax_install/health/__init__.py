"""`doctor`: whether this host, and an environment on it, are fit to train. Nothing here changes anything."""
