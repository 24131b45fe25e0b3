"""The two ways to MaxText, through Primus and straight, and the options that come with each."""

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import (
    configs,
    defaults,
    primus,
)
from rocm_jax_install.training.layers import USERS, Layer, Options
from rocm_jax_install.training.models import Model
from rocm_jax_install.training.target import Target

if TYPE_CHECKING:
    from rocm_jax_install.training.recipe import Training

_PRIMUS_GPUS = 8


def why_direct(
    record: Installed, training: "Training", named: Model | None, experiment: Path | None
) -> str | None:
    if training.direct:
        return "as asked"
    if training.source and not named and not training.model:
        return "AMD has no settings for this shape"
    if not named or "base_config" in training.overrides:
        return "the config is MaxText's own"
    if "primus" not in record.stages:
        return "Primus is not installed"
    return None if experiment else "Primus has no config for this model and GPU"


def add_direct(options: Options, named: Model | None, target: Target, record: Installed, why: str) -> None:
    if named and not (named.preset and named.preset.stem == named.name):
        raise BadInput(
            f"`{named.name}` runs only through Primus, which is not used here: {why}",
            hint="Its configs: " + ", ".join(f"{gpu} in {each or 'bf16'}" for gpu, each in named.primus),
        )
    possible = ("cpu",) if target.on_cpu else ("gpu", "cpu")
    if not (options.is_from("hardware", *USERS) and str(options["hardware"]).startswith(possible)):
        options.add(Layer.FLAG, f"the {record.release} release", {"hardware": possible[0]})
    if named:
        options.add(Layer.FLAG, "the model's name", {"model_name": named.name})
        options.add(Layer.DEFAULT, "our default, untuned", defaults.untuned(named, target.has_te))


def add_primus(options: Options, experiment: Path, generation: Generation, target: Target) -> list[str]:
    """Returns the keys of the experiment that this MaxText lacks."""
    known, theirs = options.within(Layer.BASE), dict(primus.overrides(experiment))
    shape = theirs.pop("override_model", None) or {}
    dropped = [key for key in theirs if target.on_cpu and key not in known]
    for path in primus.inherited(generation.path / "Primus", experiment):
        values = {key: value for key, value in configs.read(path).items() if key in known}
        options.add(Layer.PRIMUS, f"Primus's {path.name}", values)
    source = f"Primus's {experiment.name}"
    options.add(Layer.PRIMUS, source, {key: value for key, value in theirs.items() if key not in dropped})
    options.add(Layer.PRESET, source, shape)
    if target.on_cpu or target.devices_per_node not in (None, _PRIMUS_GPUS):
        mesh = {"ici_fsdp_parallelism": -1, "ici_expert_parallelism": 1, "ici_data_parallelism": 1}
        options.add(Layer.DEFAULT, f"Primus's config is for {_PRIMUS_GPUS} GPUs a node", mesh)
    if target.on_cpu:
        options.add(Layer.DEFAULT, "the cpu release", {"hardware": "cpu", "attention": "dot_product"})
    return dropped
