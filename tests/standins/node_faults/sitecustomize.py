"""Gives one node a fault, in the real JAX and MaxText. FAULT is NODE:KIND, and this folder is on PYTHONPATH.

`wrong` and `slow` are in every GEMM of the probe. `stuck` and `stuck-in-c` begin in the next step after the
file FAULT_TRIGGER is there. `slow-save` delays the first save that is made after that, by FAULT_SECONDS.
"""

import ctypes
import functools
import os
import sys
import time

NODE, _, KIND = os.environ.get("FAULT", "").partition(":")


def spoil_gemms():
    import jax

    jit = jax.jit

    def faulty_jit(function, **options):
        kernel = jit(function, **options)

        def run(*operands):
            product = kernel(*operands)
            for _ in range(40 * (KIND == "slow")):
                kernel(*operands).block_until_ready()
            return product.at[200, 17].add(1) if KIND == "wrong" else product

        return run if function.__name__ == "multiply" else kernel

    jax.jit = faulty_jit


def is_due():
    return os.path.exists(os.environ["FAULT_TRIGGER"])


def users_own_code():
    while is_due():
        # A call through PyDLL keeps the GIL.
        (ctypes.PyDLL(None) if KIND == "stuck-in-c" else time).sleep(3600)


@functools.cache
def wait_for_the_disk():
    time.sleep(float(os.environ["FAULT_SECONDS"]))


def before(owner, name, action):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        action()
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


class AtTheTrainersImport:
    def find_spec(self, name, path=None, target=None):
        if name != "maxtext.trainers.pre_train.train":
            return
        if KIND == "slow-save":
            from orbax.checkpoint._src.handlers.composite_checkpoint_handler import CompositeCheckpointHandler

            before(CompositeCheckpointHandler, "finalize", lambda: is_due() and wait_for_the_disk())
        else:
            from maxtext.common.data_loader import DataLoader

            before(DataLoader, "load_next_batch_pre_sharding", users_own_code)


if os.uname().nodename == NODE:
    if KIND in ("wrong", "slow") and "--screen" in sys.orig_argv:
        spoil_gemms()
    elif KIND in ("stuck", "stuck-in-c", "slow-save"):
        sys.meta_path.insert(0, AtTheTrainersImport())
