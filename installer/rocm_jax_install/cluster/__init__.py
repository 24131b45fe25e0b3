"""Runs commands on one node or many, through Slurm or SSH."""
