import importlib

_PLUGIN_MODULE_NAMES = {
    "cuda": ["jax_cuda13_plugin", "jax_cuda12_plugin"],
    "rocm": ["jax_rocm7_plugin", "jax_rocm60_plugin"],
}


def import_from_plugin(plugin_name, submodule_name):
    for package in _PLUGIN_MODULE_NAMES[plugin_name]:
        try:
            return importlib.import_module(f"{package}.{submodule_name}")
        except ImportError:
            continue
    return None
