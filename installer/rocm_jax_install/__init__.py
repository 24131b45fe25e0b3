"""Installs, verifies and runs AMD's JAX/MaxText training stack on bare metal."""

import sys

from rocm_jax_install import compat

__version__ = "0.1.0"

sys.meta_path.insert(0, compat.Finder())
