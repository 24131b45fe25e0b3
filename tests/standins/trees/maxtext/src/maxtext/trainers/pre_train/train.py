import sys

import absl  # noqa: F401
import flax  # noqa: F401
import jax

if __name__ == "__main__":
    print(f"stand-in MaxText on {jax.default_backend()}:", *sys.argv[1:])
