"""Logs as MaxText does. It diverges at a learning rate above 1, and hangs from the step `hang_at` on."""

import contextlib
import json
import os
import sys
import time

import absl  # noqa: F401
import flax  # noqa: F401
import jax


def train(options):
    # With no GPU behind the stand-in plugin, only JAX_PLATFORMS can tell the backends apart.
    backend = jax.default_backend() if os.environ.get("JAX_PLATFORMS") == "cpu" else "PJRT C API"
    print(f"stand-in MaxText: {json.dumps({'options': options, 'variables': dict(os.environ)})}")
    print(f"Config param steps: {options.get('steps', 10)}")
    print(f"System Information: Jax Backend: {backend}")
    if options.get("use_turbo_grouped_gemm") and options.get("quantization"):
        raise ValueError("use_turbo_grouped_gemm is not compatible with quantization.")
    if options.get("attention") == "missing":
        raise ModuleNotFoundError("No module named 'transformer_engine'")
    for step in range(options.get("steps", 10)):
        while step == options.get("hang_at"):
            print("W0101 rendezvous.cc:100] This thread has been waiting and may be stuck")
            time.sleep(0.1)
        loss = float("nan") if step > 1 and options.get("learning_rate", 0) > 1 else 6 / (step + 1)
        print(f"completed step: {step}, seconds: 0.500, Tokens/s/device: 128.000, loss: {loss:.3f}")


if __name__ == "__main__":
    given = dict(word.partition("=")[::2] for word in sys.argv[2:])
    for key, text in given.items():
        with contextlib.suppress(ValueError):
            given[key] = json.loads(text)
    train(given)
