"""Detects this machine's GPUs, Python, tools and resources."""
