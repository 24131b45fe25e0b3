def _discovered_rocm_plugin_module_names():
    import pkgutil

    return [module.name for module in pkgutil.iter_modules() if module.name.startswith("jax_rocm")]
