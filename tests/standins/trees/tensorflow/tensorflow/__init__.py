import gast  # noqa: F401  A wheel installed with --no-deps still needs its dependencies.

__version__ = "@VERSION@"
ORIGIN = "@ORIGIN@"
