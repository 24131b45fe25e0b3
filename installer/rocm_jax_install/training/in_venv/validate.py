"""Puts options through MaxText's own validation, with no GPU and no other node."""

import ast
import contextlib
import difflib
import functools
import gc
import importlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rocm_jax_install.base.errors import BadInput

Table = dict[str, Any]


@functools.cache
def warm_up() -> Any:
    """MaxText's `pyconfig`. The package's own __init__ is skipped: it takes 10 s to import every model."""
    # This process lives for seconds, and most of those are imports, which make little garbage.
    gc.disable()
    spec = importlib.util.find_spec("maxtext")
    assert spec
    sys.modules["maxtext"] = importlib.util.module_from_spec(spec)
    pyconfig: Any = importlib.import_module("maxtext.configs.pyconfig")

    def raise_again(error: Exception) -> None:
        raise error

    # This one would write to /dev/termination-log, and exit.
    pyconfig._handle_config_exception = raise_again
    pyconfig.max_utils.maybe_initialize_jax_distributed_system = lambda _: None
    return pyconfig


def validate_for_training(pyconfig: Any, config: Any) -> None:
    """Runs one function of `train_utils`, without that module's slow imports."""
    source = Path(pyconfig.__file__).parent.parent / "utils/train_utils.py"
    for node in ast.parse(source.read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name == "validate_train_config":
            scope: Table = {"max_logging": importlib.import_module("maxtext.utils.max_logging")}
            exec(compile(ast.Module([node], []), source, "exec"), scope)
            scope[node.name](config)


def options_from_primus(checkout: str, experiment: str, folder: Path) -> tuple[list[str], Table]:
    """The arguments that Primus's trainer would give to MaxText for this experiment."""
    if checkout not in sys.path:
        sys.path.insert(0, checkout)
    loader = importlib.import_module("primus.core.config.primus_config")
    builder = importlib.import_module("primus.backends.maxtext.argument_builder")
    trainer = importlib.import_module("primus.backends.maxtext.maxtext_pretrain_trainer")
    (folder / "experiment.yaml").write_text(experiment)
    before = os.getcwd()
    # The loader makes the experiment's workspace, under the current folder.
    os.chdir(folder)
    try:
        module = loader.get_module_config(
            loader.load_primus_config(folder / "experiment.yaml"), "pre_trainer"
        )
    finally:
        os.chdir(before)
    options = builder.namespace_to_dict(module.params)
    shape = options.pop("override_model", None) or {}
    kept = {key: value for key, value in options.items() if key not in trainer._PRIMUS_ONLY_PARAMS}
    (folder / "options.yml").write_text(importlib.import_module("yaml").safe_dump(kept))
    return [str(folder / "options.yml")], shape


@contextlib.contextmanager
def as_on_the_nodes(pyconfig: Any, request: Table) -> Iterator[None]:
    """The job's devices and M_ variables, in place of this process's."""
    from unittest import mock

    def slices(keys: Table, *_: object) -> int:
        return int(request["slices"] if keys.get("num_slices", -1) == -1 else keys["num_slices"])

    devices = pyconfig.jax.devices()[:1] * request["devices"]
    with (
        mock.patch.dict(os.environ, request["variables"]),
        mock.patch.object(pyconfig.jax, "devices", lambda *_: devices),
        mock.patch.object(pyconfig.max_utils, "get_num_slices", slices),
    ):
        yield


def refusal(error: Exception) -> BadInput:
    if unknown := re.match(r"'(.+?)' not in '(.*)'\.$", str(error), re.DOTALL):
        nearest = difflib.get_close_matches(unknown[1], unknown[2].split("', '"), n=1)
        fix = f"Did you mean `{nearest[0]}`?" if nearest else "Its configs/base.yml lists them all."
        return BadInput(f"MaxText has no option `{unknown[1]}`", hint=fix)
    # Pydantic's own text would repeat the input, which may hold a token.
    problems: Any = getattr(error, "errors", lambda: [{"loc": (), "msg": str(error)}])()
    causes = (
        ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
        for each in problems
    )
    return BadInput(f"MaxText refuses these options: {' '.join('; '.join(causes).split())[:600]}")


def fill_mesh(pyconfig: Any, config: Any, devices: int) -> dict[str, int]:
    """The size of each axis of the mesh."""
    slices = config.num_slices
    sizes = dict.fromkeys(config.mesh_axes, 1)
    levels = [("ici", devices, "devices")]
    if slices > 1:
        levels = [("ici", devices // slices, "devices of each node"), ("dcn", slices, "nodes")]
    for level, count, unit in levels:
        try:
            wanted = list(getattr(config, f"{level}_parallelism"))
            filled = pyconfig.max_utils.fill_unspecified_mesh_axes(wanted, count, level.upper())
        except AssertionError:
            axes = re.compile(rf"{level}_\w+_parallelism")
            given = [
                f"{key}={size}" for key, size in config.get_keys().items() if axes.match(key) and size != 1
            ]
            raise BadInput(
                f"The mesh does not fit: {' × '.join(given) or 'every axis is 1, which'} "
                f"cannot make {count}, the number of {unit}",
                hint=f"The {level}_*_parallelism options must multiply to {count}. One may be -1: the rest.",
            ) from None
        sizes = {axis: sizes[axis] * size for axis, size in zip(sizes, filled, strict=False)}
    return sizes


def configure(request: Table) -> Any:
    """MaxText's config, as the ranks would have it."""
    pyconfig = warm_up()
    with tempfile.TemporaryDirectory() as folder, as_on_the_nodes(pyconfig, request):
        arguments, shape = request["arguments"], dict[str, Any]()
        if request["experiment"]:
            arguments, shape = options_from_primus(request["primus"], request["experiment"], Path(folder))
        try:
            config = pyconfig.initialize(["", *arguments], **shape)
            validate_for_training(pyconfig, config)
        except (ValueError, AssertionError, NotImplementedError) as error:
            raise refusal(error) from None
    return config


def answer(request: Table) -> Table:
    config = configure(request)
    mesh = fill_mesh(warm_up(), config, request["devices"]) if request["devices_are_known"] else {}
    values = {key: getattr(value, "value", value) for key, value in config.get_keys().items()}
    return {"values": values, "mesh": mesh}
