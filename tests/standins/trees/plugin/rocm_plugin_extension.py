import ctypes
from pathlib import Path

try:
    _library = ctypes.CDLL(str(Path(__file__).with_name("_extension.so")))
except OSError as error:
    raise ImportError(str(error)) from None
_library.plugin_rccl_origin.restype = ctypes.c_char_p


def rccl_origin():
    """Which RCCL the loader chose: "stock" or "rebuilt <targets>"."""
    return _library.plugin_rccl_origin().decode()
