"""Asks the generation's own MaxText what it makes of a recipe."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import models, primus, ranks
from rocm_jax_install.training.epochs import USUAL_GPUS
from rocm_jax_install.training.helper import Helper
from rocm_jax_install.training.recipe import Recipe


@dataclass(frozen=True)
class Resolved:
    """MaxText's options with all that it derives from them, and the size of each axis of its mesh."""

    values: Mapping[str, Any]
    mesh: Mapping[str, int]


# MaxText takes seconds to import, so all the trainings of a bench share the process and its answers.
_helpers: dict[tuple[Generation, str | None], Helper] = {}
_answers: dict[tuple[Generation, str], Resolved | None] = {}


def helper(generation: Generation, environ: Mapping[str, str]) -> Helper | None:
    """None if this MaxText cannot be asked."""
    if not (models.maxtext_configs(generation) / "pyconfig.py").exists():
        return None
    return _helpers.setdefault((generation, None), Helper(generation, "validate", neutral(environ)))


def compiler(generation: Generation, environ: Mapping[str, str], xla_flags: str) -> Helper:
    """XLA reads its flags once, so other flags take another process. Only one lives at a time."""
    key = (generation, xla_flags)
    for other, each in _helpers.items():
        if other != key and other[1] is not None:
            each.close()
    return _helpers.setdefault(key, Helper(generation, "compile_step", neutral(environ)))


def neutral(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(("M_", "JAX_"))}


def close() -> None:
    """Free the memory of the processes. Their answers are kept."""
    for each in _helpers.values():
        each.close()


def resolve(
    generation: Generation, recipe: Recipe, settings: Settings, environ: Mapping[str, str]
) -> Resolved | None:
    """Raises what MaxText would. None if it cannot be asked."""
    if not (maxtext := helper(generation, environ)):
        return None
    request = request_for(generation, recipe, settings)
    key = (generation, json.dumps(request, default=str))
    if key not in _answers:
        try:
            _answers[key] = Resolved(**maxtext.ask(request))
        except BadInput as refusal:
            raise BadInput(console.plain(refusal.summary, recipe.secrets), hint=refusal.hint) from None
        except Failure as failure:
            cause = console.plain(failure.summary, recipe.secrets)
            console.warn(f"The options were not checked, as MaxText failed here: {cause}")
            _answers[key] = None
    return _answers[key]


def request_for(
    generation: Generation, recipe: Recipe, settings: Settings, changes: Mapping[str, object] | None = None
) -> dict[str, object]:
    """The question to a helper about this recipe, with some options changed."""
    arguments = {**recipe.arguments, **(changes or {})}
    # The run's own paths do not matter to it, and without them one answer serves every folder.
    options = {key: "/folder" if isinstance(value, Path) else value for key, value in arguments.items()}
    nodes, per_node = int(settings["NNODES"].value), recipe.target.devices_per_node
    experiment = None
    if recipe.route == "primus":
        experiment = primus.experiment(recipe.config, recipe.config.parent, options, recipe.dropped, ())
    return {
        "devices": nodes * (per_node or USUAL_GPUS),
        "devices_are_known": per_node is not None,
        # To JAX, the GPUs of each node are one slice.
        "slices": nodes if recipe.on_gpus else 1,
        # MaxText refuses an option that is both a variable and an argument.
        "variables": {
            name: value
            for name, value in variables.values(settings).items()
            if name.startswith("M_") and name[2:].lower() not in (changes or {})
        },
        "primus": generation.path / "Primus",
        "arguments": [recipe.config, *(ranks.argument(key, value) for key, value in options.items())],
        "experiment": experiment,
    }
