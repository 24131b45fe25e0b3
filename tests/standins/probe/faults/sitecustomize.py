"""Corrupts JAX's results: each operation on one device of four, so that the others must still pass."""

import sys


def install():
    import jax
    import jax.numpy as jnp

    jit, solve, uniform, psum = jax.jit, jnp.linalg.solve, jax.random.uniform, jax.lax.psum
    gemm_faults = {
        ("float32", 0): lambda c: c.at[200, 17].add(1),
        ("bfloat16", 1): lambda c: c.at[3, 250].set(jnp.nan),
        # What reading one fp8 format as the other does: their exponent biases differ by one.
        ("float8_e4m3fnuz", 2): lambda c: c * 4,
        ("float8_e4m3fn", 3): lambda c: c.at[-1].set(0),
    }

    def corrupt(result, first):
        if first.ndim == 2 and (fault := gemm_faults.get((first.dtype.name, first.device.id))):
            return fault(result)
        if first.ndim == 4 and first.device.id == 0:
            return result[0] * 1.1, *result[1:]
        if first.ndim == 4 and first.device.id == 3:
            return *result[:2], result[2].at[:, :, 1].multiply(1.1), result[3]
        return result

    def faulty_jit(function, **options):
        kernel = jit(function, **options)
        if "probe" not in getattr(function, "__module__", ""):
            return kernel

        def run(*operands):
            return corrupt(kernel(*operands), operands[0])

        run.lower = kernel.lower
        return run

    def scaled_on(device, operation, factor):
        def run(*operands):
            result = operation(*operands)
            return result * factor if result.device.id == device else result

        return run

    jax.jit = faulty_jit
    jnp.linalg.solve = scaled_on(1, solve, 1.001)
    jax.random.uniform = scaled_on(2, uniform, 0.95)
    jax.lax.psum = lambda row, axis: psum(row, axis) + (jax.lax.axis_index(axis) == 3) * (row == row.max())


if "-m" not in sys.orig_argv:
    install()
