"""Compiles MaxText's training step for GPUs that are not there, by way of its own `train_compile`."""

import contextlib
import functools
import gc
import importlib
import json
import os
import re
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from rocm_jax_install.training.in_venv import validate
from rocm_jax_install.training.in_venv.validate import Table

_LONGEST_MINUTES = 5
# Errors of the compiler that no GPU would cure.
_CERTAIN = re.compile(
    "cannot be used for gpu lowering|Shared memory size limit exceeded|should be divisible by"
)
_ABOUT_THE_DEVICE = re.compile(r"device|backend|platform|memory.kind|\bhip|rocm", re.IGNORECASE)
_MODEL_CODE = re.compile(r"/maxtext/(layers|models|kernels)/")
_GPU_LIBRARIES = re.compile(r"/(transformer_engine|primus_turbo)/|fused_attention\.py")


class Compiled(BaseException):
    """Leaves `train_compile` before it saves or uploads anything."""


@functools.cache
def absent_devices(arch: str, compute_units: int, gib: int, nodes: int, per_node: int) -> list[Any]:
    from rocm_jax_install.env.probe import absent_gpus, spec

    return absent_gpus.devices(spec.Target(arch, compute_units, gib), nodes, per_node)


@functools.cache
def import_compiler(base: str) -> Any:
    """`base` is the JSON of what --from changes in the step. One command has only one such model."""
    from rocm_jax_install.training.in_venv import fused_attention, published

    validate.warm_up()
    train_compile: Any = importlib.import_module("maxtext.trainers.pre_train.train_compile")
    train_compile.jax.config.update("jax_enable_compilation_cache", False)
    fused_attention.stand_in()
    if changes := json.loads(base):
        published.change_model(changes)
    gc.freeze()
    gc.enable()
    return train_compile


def make_mesh(config: Any, devices: list[Any]) -> Any:
    """With the settings of JAX that MaxText's trainer makes. The order of the devices costs no memory."""
    jax, numpy = importlib.import_module("jax"), importlib.import_module("numpy")
    jax.config.update("jax_use_shardy_partitioner", config.shardy)
    if hasattr(config, "remove_size_one_mesh_axis_from_type"):
        jax.config.update(
            "jax_remove_size_one_mesh_axis_from_type", config.remove_size_one_mesh_axis_from_type
        )
    sizes = validate.fill_mesh(validate.warm_up(), config, len(devices))
    kind = (
        jax.sharding.AxisType.Explicit
        if config.shard_mode.value == "explicit"
        else jax.sharding.AxisType.Auto
    )
    grid = numpy.array(devices).reshape(list(sizes.values()))
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=(kind,) * len(sizes))


def compile_step(train_compile: Any, config: Any, mesh: Any) -> Any:
    """XLA's account of one device's memory. A MaxText without one of these functions fails by its name."""
    jit_and_compile = train_compile.jit_and_compile
    # To trace the model, MaxText fills whole global batches with NumPy: a gigabyte, for 1,024 GPUs.
    lazy_numpy = types.SimpleNamespace(**vars(importlib.import_module("numpy")))
    lazy_numpy.ones = train_compile.jax.numpy.ones

    def compile_and_leave(*arguments: object, **keywords: object) -> None:
        raise Compiled(jit_and_compile(*arguments, **keywords).memory_analysis())

    with (
        mock.patch.object(train_compile.pyconfig, "initialize", lambda *_, **__: config),
        mock.patch.object(train_compile, "validate_config"),
        mock.patch.object(train_compile, "get_topology_mesh", lambda _: mesh),
        mock.patch.object(train_compile, "jit_and_compile", compile_and_leave),
        mock.patch.object(train_compile.maxtext_utils, "maybe_dump_jaxpr", create=True),
        mock.patch.object(train_compile.maxtext_utils, "np", lazy_numpy, create=True),
    ):
        try:
            train_compile.main([""])
        except Compiled as compiled:
            return compiled.args[0]
    raise RuntimeError("this MaxText's train_compile does not call jit_and_compile")


def would_fail_on_a_gpu(error: Exception) -> bool:
    """If in doubt, no: the missing device, or our own hooks, may be the cause."""
    if _CERTAIN.search(str(error)):
        return True
    files = " ".join(frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return (
        isinstance(error, (ValueError, TypeError, AssertionError, NotImplementedError))
        and bool(_MODEL_CODE.search(files))
        and not _GPU_LIBRARIES.search(files)
        and not _ABOUT_THE_DEVICE.search(str(error))
    )


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """XLA cannot be interrupted, so the process ends."""

    def give_up() -> None:
        print(f"\nit took more than {_LONGEST_MINUTES} minutes", flush=True)
        os._exit(1)

    timer = threading.Timer(60 * _LONGEST_MINUTES, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def answer(request: Table) -> Table:
    """XLA reads its flags once, so all the requests to one process must have the same."""
    os.environ["XLA_FLAGS"] = request["xla_flags"]
    nodes = request["slices"]
    # Before MaxText's slow imports, so that a plugin that cannot compile says so at once.
    devices = absent_devices(*request["gpu"], nodes, request["devices"] // nodes)
    train_compile = import_compiler(json.dumps(request.get("base")))
    config = validate.configure(request)
    mesh = make_mesh(config, devices)
    try:
        with time_limit():
            sizes = compile_step(train_compile, config, mesh)
    except Exception as error:
        if not would_fail_on_a_gpu(error):
            raise
        return {"error": " ".join(str(error).split())[:400] or type(error).__name__}
    finally:
        train_compile.jax.clear_caches()
    # The sum that MaxText prints as "Total memory size".
    state = sizes.argument_size_in_bytes
    total = state + sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {"state_gib": state / 2**30, "total_gib": total / 2**30}
