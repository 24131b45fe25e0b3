import ctypes

import flax  # noqa: F401

from ..common import LIBRARIES

_path = next(LIBRARIES.glob("transformer_engine_jax*.so"), None)
if _path is None:
    raise ImportError("Could not find the shared object file for the Transformer Engine jax extension")
_extension = ctypes.CDLL(str(_path))
_extension.origin.restype = ctypes.c_char_p


def origin():
    """How the extension was made: "wheel", "sdist" or "source <targets>"."""
    return _extension.origin().decode()
