"""Makes JAX's devices look like GPUs whose memory another job holds."""

import jax

local_devices = jax.local_devices


def device_put(*operands):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4 bytes.")


jax.local_devices = lambda backend=None: local_devices()
jax.device_put = device_put
