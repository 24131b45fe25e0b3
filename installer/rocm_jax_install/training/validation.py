"""Asks the generation's own MaxText what it makes of a recipe. One process answers many questions."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import secret_values
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.env.activation import inside
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import models, primus, ranks
from rocm_jax_install.training.recipe import Recipe, devices_per_node

_SCRIPT = Path(__file__).with_name("in_venv") / "validate.py"
_USUAL_GPUS = 8


@dataclass(frozen=True)
class Resolved:
    """MaxText's options with all that it derives from them, and the size of each axis of its mesh."""

    values: Mapping[str, Any]
    mesh: Mapping[str, int]


class _Validator:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._child: subprocess.Popen[str] | None = None
        self._answers: dict[str, dict[str, Any]] = {}

    def start(self, user: Mapping[str, str]) -> None:
        if self._child:
            return
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            inside(self._generation.env_script, [str(self._generation.python), "-B", str(_SCRIPT)]),
            env={name: value for name, value in user.items() if not name.startswith(("M_", "JAX_"))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
        )

    def ask(self, request: Mapping[str, object], user: Mapping[str, str]) -> dict[str, Any]:
        line = json.dumps(request, default=str)
        if line not in self._answers:
            self.start(user)
            assert self._child and self._child.stdin and self._child.stdout
            with contextlib.suppress(BrokenPipeError):
                print(line, file=self._child.stdin, flush=True)
            if answer := self._child.stdout.readline():
                self._answers[line] = json.loads(answer)
            else:
                self._errors.seek(0)
                self._answers[line] = {"trouble": self._errors.read().strip().rpartition("\n")[2][:300]}
        return self._answers[line]

    def close(self) -> None:
        if child := self._child:
            self._child = None
            process.stop_group(child)
            for file in filter(None, (child.stdin, self._errors)):
                with contextlib.suppress(OSError):
                    file.close()


_validators: dict[Generation, _Validator] = {}


def _validator(generation: Generation) -> _Validator | None:
    if not (models.maxtext_configs(generation) / "pyconfig.py").exists():
        return None
    return _validators.setdefault(generation, _Validator(generation))


def warm_up(generation: Generation, user: Mapping[str, str]) -> None:
    """Start MaxText's imports now, so that they overlap with other work."""
    if validator := _validator(generation):
        validator.start(user)


def close() -> None:
    """Free the memory of the process. Its answers are kept."""
    for validator in _validators.values():
        validator.close()


def resolve(
    generation: Generation,
    recipe: Recipe,
    settings: Settings,
    user: Mapping[str, str],
    checkpoint: Path | None = None,
) -> Resolved | None:
    """Raises what MaxText would. None if this MaxText cannot be asked. A `checkpoint` must fit the model."""
    if not (validator := _validator(generation)):
        return None
    # The run's own paths do not matter to it, and without them one answer serves every folder.
    options = {key: "/folder" if isinstance(value, Path) else value for key, value in recipe.options.items()}
    nodes, per_node = int(settings["NNODES"].value), devices_per_node(settings)
    request: dict[str, object] = {
        "devices": nodes * (per_node or _USUAL_GPUS),
        "devices_are_known": per_node is not None,
        # To JAX, the GPUs of each node are one slice.
        "slices": nodes if recipe.on_gpus else 1,
        "variables": {
            name: value for name, value in variables.values(settings).items() if name.startswith("M_")
        },
        "primus": generation.path / "Primus",
        "arguments": [recipe.config, *(ranks.argument(key, value) for key, value in options.items())],
        "experiment": None,
        "checkpoint": checkpoint,
    }
    if recipe.route == "primus":
        request["experiment"] = primus.experiment(
            recipe.config, recipe.config.parent, options, recipe.dropped, ()
        )
    answer = validator.ask(request, user)
    secrets = secret_values({key: str(value) for key, value in recipe.effective.items()})
    if "refusal" in answer:
        raise BadInput(console.plain(answer["refusal"][0], secrets), hint=answer["refusal"][1])
    if "trouble" in answer:
        console.warn(
            console.plain(
                f"The options were not checked, as MaxText failed here: {answer['trouble']}", secrets
            )
        )
        return None
    return Resolved(answer["values"], answer["mesh"])
