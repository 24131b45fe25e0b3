from . import common  # noqa: F401

__version__ = "@VERSION@"
