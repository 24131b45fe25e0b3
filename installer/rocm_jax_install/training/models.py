"""The models that a generation can train, under every name that people know them by."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base.errors import BadInput, did_you_mean
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import configs

# The models of AMD's benchmarking guide, by MaxText's names, with the sequence length that we default to.
LISTED = {
    "llama2-7b": 4096,
    "llama2-70b": 4096,
    "llama3-8b": 8192,
    "llama3-70b": 8192,
    "llama3.1-8b": 8192,
    "llama3.1-70b": 8192,
    "llama3.3-70b": 8192,
    "deepseek2-16b": 4096,
    "mixtral-8x7b": 4096,
}
PRIMUS_CONFIGS = "Primus/examples/maxtext/configs"
_ALIASES = dict.fromkeys(("deepseekv2lite", "deepseekv2lite16b", "deepseekv216b"), "deepseek216b")
_MAD_TAG = re.compile(r"jax_maxtext_train_|(?:jax-maxtext/)?maxtext_MI\d+[A-Z]_", re.IGNORECASE)
_PRIMUS_STEM = re.compile(r"(.+?)(?:-(bf16|nanoo_fp8|fp8)(-.+?)?)?(?:-pretrain)?", re.IGNORECASE)


@dataclass(frozen=True)
class Model:
    name: str
    # MaxText's file of the model's shape.
    preset: Path | None = None
    # Primus's configs, by GPU folder and precision. The older file names have the precision "".
    primus: dict[tuple[str, str], Path] = field(default_factory=dict)

    def shape(self) -> configs.Table:
        return configs.read(self.preset) if self.preset else {}

    def precision_of(self, config: Path) -> str:
        """As the name of one of its Primus configs gives it."""
        return next(precision for (_, precision), path in self.primus.items() if path == config)

    def primus_config(self, gpu: str | None, arch: str | None, precision: str | None) -> Path | None:
        """The GPU's own folder, else its family's. Without an eight-bit config, bf16's serves."""
        precisions = [quantization("fp8", arch), "bf16", ""] if precision == "fp8" else ["bf16", ""]
        # The batches of either family would not fit gfx90a's memory.
        family = {"gfx950": "MI355X", "gfx90a": ""}.get(arch or "", "MI300X")
        folders = (gpu or "", family)
        choices = ((folder, each) for each in precisions for folder in folders)
        return next((self.primus[choice] for choice in choices if choice in self.primus), None)


def quantization(precision: str | None, arch: str | None) -> str:
    """MaxText's name for a precision on this GPU. gfx94x has its own eight-bit format, FNUZ."""
    if precision != "fp8":
        return ""
    return "nanoo_fp8" if (arch or "").startswith("gfx94") else "fp8"


def maxtext_configs(generation: Generation) -> Path:
    for root in (generation.path / "maxtext/src", generation.site_packages):
        if (root / "maxtext/configs/base.yml").exists():
            return root / "maxtext/configs"
    raise BadInput(
        f"Generation {generation.number} has no MaxText",
        hint=f"Install it: rocm-jax-install all --prefix {generation.prefix.path}",
    )


def _key(name: str) -> str:
    bare = re.sub(r"[\s_()-]", "", name.lower())
    return _ALIASES.get(bare, bare)


def _split(stem: str) -> tuple[str, str]:
    """A name such as llama2_7B-fp8-pretrain, as the model (with any variant) and the precision."""
    found = _PRIMUS_STEM.fullmatch(stem)
    if not found:
        return stem, ""
    return found[1] + (found[3] or "").removesuffix("-pretrain"), (found[2] or "").lower()


def catalogue(generation: Generation) -> dict[str, Model]:
    """By name, with the listed models first."""
    # From 0.2.7, most models of AMD's guide lie in models/deprecated/, and still train.
    presets = sorted(maxtext_configs(generation).glob("models/**/*.yml"))
    models = {_key(path.stem): Model(path.stem, path) for path in presets}
    for path in sorted((generation.path / PRIMUS_CONFIGS).glob("*/*-pretrain.yaml")):
        name, precision = _split(path.stem)
        base = models.get(_key(name.partition("-")[0]))
        variant = Model(name.lower().replace("_", "-"), base.preset if base else None)
        models.setdefault(_key(name), variant).primus[path.parent.name, precision] = path
    order = {name: place for place, name in enumerate(LISTED)}
    ordered = sorted(models.values(), key=lambda model: (order.get(model.name, len(order)), model.name))
    return {model.name: model for model in ordered}


def find(generation: Generation, text: str) -> tuple[Model, str | None]:
    """The model that a name, a Primus config's name or a MAD tag means, and the precision that it implies."""
    models = catalogue(generation)
    name, precision = _split(_MAD_TAG.sub("", text.strip(), count=1))
    for model in models.values():
        if _key(model.name) == _key(name):
            return model, precision.removeprefix("nanoo_") or None
    guess = did_you_mean(name, list(models))
    listing = "`rocm-jax-install train --list` shows them all."
    raise BadInput(f"Unknown model `{text}`", hint=f"{guess} {listing}" if guess.endswith("?") else listing)
