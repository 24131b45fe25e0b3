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
from rocm_jax_install.training.helper import Helper
from rocm_jax_install.training.recipe import Recipe

_USUAL_GPUS = 8


@dataclass(frozen=True)
class Resolved:
    """MaxText's options with all that it derives from them, and the size of each axis of its mesh."""

    values: Mapping[str, Any]
    mesh: Mapping[str, int]


# MaxText takes seconds to import, so all the trainings of a bench share the process and its answers.
_helpers: dict[Generation, Helper] = {}
_answers: dict[tuple[Generation, str], Resolved | None] = {}


def helper(generation: Generation, environ: Mapping[str, str]) -> Helper | None:
    """None if this MaxText cannot be asked."""
    if not (models.maxtext_configs(generation) / "pyconfig.py").exists():
        return None
    neutral = {name: value for name, value in environ.items() if not name.startswith(("M_", "JAX_"))}
    return _helpers.setdefault(generation, Helper(generation, "validate", neutral))


def close() -> None:
    """Free the memory of the process. Its answers are kept."""
    for each in _helpers.values():
        each.close()


def resolve(
    generation: Generation, recipe: Recipe, settings: Settings, environ: Mapping[str, str]
) -> Resolved | None:
    """Raises what MaxText would. None if it cannot be asked."""
    if not (maxtext := helper(generation, environ)):
        return None
    request = _request(generation, recipe, settings)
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


def _request(generation: Generation, recipe: Recipe, settings: Settings) -> dict[str, object]:
    # The run's own paths do not matter to it, and without them one answer serves every folder.
    options = {
        key: "/folder" if isinstance(value, Path) else value for key, value in recipe.arguments.items()
    }
    nodes, per_node = int(settings["NNODES"].value), recipe.target.devices_per_node
    experiment = None
    if recipe.route == "primus":
        experiment = primus.experiment(recipe.config, recipe.config.parent, options, recipe.dropped, ())
    return {
        "devices": nodes * (per_node or _USUAL_GPUS),
        "devices_are_known": per_node is not None,
        # To JAX, the GPUs of each node are one slice.
        "slices": nodes if recipe.on_gpus else 1,
        "variables": {
            name: value for name, value in variables.values(settings).items() if name.startswith("M_")
        },
        "primus": generation.path / "Primus",
        "arguments": [recipe.config, *(ranks.argument(key, value) for key, value in options.items())],
        "experiment": experiment,
    }
