"""Loads $LIBRARY at the first collective, as the ROCm plugin may load RCCL."""

import ctypes
import os
import sys

if "-m" not in sys.orig_argv:
    import jax

    psum = jax.lax.psum
    jax.lax.psum = lambda *operands: ctypes.CDLL(os.environ["LIBRARY"]) and psum(*operands)
