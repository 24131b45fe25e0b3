import importlib

rocm_plugin_extension = None
for pkg_name in ["jax_rocm7_plugin", "jax_rocm60_plugin", "jaxlib.rocm"]:
    try:
        rocm_plugin_extension = importlib.import_module(f"{pkg_name}.rocm_plugin_extension")
    except ImportError:
        continue
    break
