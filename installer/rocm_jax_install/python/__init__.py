"""Python packages: one resolution, the wheels that it names, and the venv that holds them."""
