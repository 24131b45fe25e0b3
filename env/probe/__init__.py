"""The verification probe: a program for the installed environment's Python, which imports nothing of ours."""
