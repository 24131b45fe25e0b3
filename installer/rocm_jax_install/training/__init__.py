"""Trains a model on an installed generation, through Primus or straight with MaxText."""
