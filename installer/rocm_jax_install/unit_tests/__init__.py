"""Runs the installed components' own test suites."""
