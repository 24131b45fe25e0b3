"""Stands in for TransformerEngine."""
