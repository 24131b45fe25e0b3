import importlib

major = __name__.rpartition('xla_rocm')[2]  # fmt: skip
rocm_plugin_extension = importlib.import_module(f"jax_rocm{major}_plugin.rocm_plugin_extension")
