import os
from types import SimpleNamespace

import jaxlib

__version__ = "@VERSION@"

if jaxlib.__version__ != __version__:
    raise RuntimeError(f"jaxlib version {jaxlib.__version__} is incompatible with jax version {__version__}")


def devices(backend=None):
    if os.environ.get("JAX_PLATFORMS") != "cpu":
        raise RuntimeError(
            "Unable to initialize backend 'rocm': Backend 'rocm' is not in the list of known backends: "
            "['cpu', 'tpu']."
        )
    return [SimpleNamespace(id=0, platform="cpu", device_kind="cpu")]


def default_backend():
    return devices()[0].platform
