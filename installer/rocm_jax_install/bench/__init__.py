"""Runs the sweeps of a CVS config or of a model, and hands each run to `report`."""
