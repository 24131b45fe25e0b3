"""Reads the logs of training runs."""
