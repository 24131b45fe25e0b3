"""Scores MLPerf Training results."""
