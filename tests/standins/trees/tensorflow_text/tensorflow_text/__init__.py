import tensorflow

__version__ = "@VERSION@"

if tensorflow.__version__.split(".")[:2] != __version__.split(".")[:2]:
    raise ImportError("_regex_split_ops.so: undefined symbol: _ZN4absl12lts_202501276StatusC1Ev")
