import ctypes
from pathlib import Path

try:
    ctypes.CDLL(str(Path(__file__).with_name("_extension.so")))
except OSError as error:
    raise ImportError(str(error)) from None


def rccl_origin():
    """Which RCCL the loader gives the plugin's compiler: "stock" or "rebuilt <targets>"."""
    (path,) = Path(__file__).parent.parent.glob("jax_plugins/*/xla_rocm_plugin.so")
    compiler = ctypes.CDLL(str(path))
    compiler.plugin_rccl_origin.restype = ctypes.c_char_p
    return compiler.plugin_rccl_origin().decode()
