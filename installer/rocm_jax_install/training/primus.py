"""Primus's experiment configs: what one sets, and the copy that carries a run's own options."""

import copy
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import yaml

from rocm_jax_install.training import configs
from rocm_jax_install.training.configs import Table

MEMORY_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# The batches of Primus's configs are tuned for this share, which it takes only where none is set.
USUAL_MEMORY_FRACTION = ".97"


def _trainer(experiment: Path) -> Table:
    return (configs.read(experiment).get("modules") or {}).get("pre_trainer") or {}


def overrides(experiment: Path) -> Table:
    """The options of MaxText that an experiment sets itself."""
    return _trainer(experiment).get("overrides") or {}


def variables(experiment: Path) -> dict[str, str]:
    """Those of the experiment's `env` block."""
    block = configs.read(experiment).get("env")
    return {name: str(value) for name, value in block.items()} if isinstance(block, dict) else {}


def inherited(checkout: Path, experiment: Path) -> list[Path]:
    """Primus's files for the trainer and for the model. Each beats those before it."""
    found = []
    for key, folder in (("config", "modules"), ("model", "models")):
        if name := _trainer(experiment).get(key):
            found += _with_parents(checkout / "primus/configs" / folder / "maxtext" / name)
    return found


def _with_parents(path: Path) -> list[Path]:
    if not path.is_file():
        return []
    parents = [each for name in _extended(configs.read(path)) for each in _with_parents(path.parent / name)]
    return [*parents, path]


def _extended(config: Table) -> list[str]:
    names = config.get("extends") or []
    return [names] if isinstance(names, str) else names


def _value(given: object) -> object:
    """A path stays the user's, though Primus runs in another folder."""
    if isinstance(given, Path):
        return str(given)
    value = configs.parse_value(given) if isinstance(given, str) else given
    is_path = isinstance(value, str) and "/" in value and (value.startswith(".") or os.path.exists(value))
    return os.path.abspath(str(value)) if is_path else value


def experiment(
    path: Path, there: Path, options: Mapping[str, object], dropped: Collection[str], kept: Collection[str]
) -> str:
    """The config with our options in it, as some versions of Primus pass their arguments through `eval`.

    `there` is its folder on the node. Its `env` block would beat everything, so it loses the `kept` names.
    """
    config = copy.deepcopy(configs.read(path))
    trainer = config.setdefault("modules", {}).setdefault("pre_trainer", {})
    trainer["overrides"] = {key: value for key, value in overrides(path).items() if key not in dropped}
    for dotted, value in options.items():
        *parents, key = dotted.split(".")
        table = trainer["overrides"]
        for parent in parents:
            table[parent] = dict(table.get(parent) or {})
            table = table[parent]
        table[key] = _value(value)
    if isinstance(config.get("env"), dict):
        # The user's XLA_FLAGS_APPEND goes on top of the config's, in the training process.
        lost = set(kept) - {"XLA_FLAGS_APPEND"}
        config["env"] = {name: value for name, value in config["env"].items() if name not in lost}
    if extended := _extended(config):
        config["extends"] = [str(there / name) for name in extended]
    return yaml.safe_dump(config, sort_keys=False)
