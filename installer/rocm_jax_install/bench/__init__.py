"""Accepts an installation by its numbers: benchmarks, thresholds, reports and MLPerf scores."""
