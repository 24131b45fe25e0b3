"""Proof that the environment computes. The runner calls verification.py on every candidate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_jax_install.building.stage import Stage

if TYPE_CHECKING:
    pass


class Verify(Stage):
    name = "verify"
    summary = "Run kernels and compare them with a reference"
    needs = ("manifest",)
