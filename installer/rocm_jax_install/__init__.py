"""Installs, verifies and runs AMD's JAX/MaxText training stack on bare metal."""
