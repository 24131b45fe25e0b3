import ctypes
from pathlib import Path

import flydsl  # noqa: F401
import jax  # noqa: F401

_extension = ctypes.CDLL(str(next(Path(__file__).parent.glob("_C*.so"))))
