"""Installs, verifies and runs AMD's JAX/MaxText training stack on bare metal."""

__version__ = "0.1.0"
