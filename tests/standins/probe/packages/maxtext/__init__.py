"""Stands in for MaxText."""
