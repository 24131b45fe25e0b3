"""Judges runs by their numbers: metrics, thresholds, comparisons and the files of a report."""
