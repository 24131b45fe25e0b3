"""Proof that the environment computes. The runner calls install/verification.py on every new generation."""

from rocm_jax_install.building.stage import Stage
from rocm_jax_install.manifests.schema import Settings


class Verify(Stage[Settings]):
    name = "verify"
    summary = "Run kernels and compare them with a reference"
    needs = ("manifest",)
