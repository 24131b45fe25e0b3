"""A training run as it lies on disk: its files, its records, its steps and its verdict."""
