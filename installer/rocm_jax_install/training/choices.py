"""The user's own options: from a config, M_ variables and the command line, now and at earlier launches."""

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.runs.records import Command
from rocm_jax_install.training import (
    configs,
    defaults,
)
from rocm_jax_install.training.layers import Layer, Options
from rocm_jax_install.training.models import Model

if TYPE_CHECKING:
    from rocm_jax_install.training.recipe import Training

_REMEMBERED = "remembered from an earlier launch"


def add(options: Options, config: Path, shipped: Path, training: "Training", settings: Settings) -> None:
    chain = configs.lineage(config, shipped)
    options.add(Layer.BASE, "MaxText", configs.merged(chain))
    own: dict[str, tuple[object, str]] = {}
    for path in reversed(chain):
        if not path.samefile(shipped / "base.yml"):
            own |= {key: (value, str(path)) for key, value in configs.read(path).items()}
    for name, setting in settings.items():
        if name.startswith("M_") and name[2:].lower() in configs.read(shipped / "base.yml"):
            own[name[2:].lower()] = (configs.parse_value(setting.value), name)
    for key, (value, source) in own.items():
        # An empty value, as in a copy of base.yml, is no choice. But no limit on checkpoints is one.
        if key != "base_config" and (value not in ("", None, "None") or key == defaults.KEEP):
            options.add(Layer.CONFIG, source, {key: value})

    earlier = training.earlier.command if training.earlier else Command()
    removed = {key: value for key, value in earlier.configured.items() if key not in own}
    options.add(Layer.REMEMBERED_CONFIG, _REMEMBERED, removed)
    # A line of the config that has been edited since is the later wish, and so is another --precision.
    configured = options.within(Layer.CONFIG).items()
    edited = {key for key, choice in configured if earlier.configured.get(key, choice.value) != choice.value}
    if training.precision != earlier.flags.get("precision"):
        edited.add("quantization")
    for source, words in (
        (_REMEMBERED, {key: value for key, value in earlier.overrides.items() if key not in edited}),
        ("the command line", training.overrides),
    ):
        passed = {key: value for key, value in words.items() if key not in ("base_config", "hf_access_token")}
        options.add(Layer.COMMAND_LINE, source, passed)


def add_preset(options: Options, model: Model, shipped: Path) -> None:
    """MaxText lets the preset beat a config without a word, so the user's own values are passed again."""
    preset, base = model.shape(), configs.read(shipped / "base.yml")
    options.add(Layer.PRESET, "the model", preset)
    for key in [key for key in preset if options.is_from(key, Layer.REMEMBERED_CONFIG, Layer.CONFIG)]:
        if options.choices[key].source.startswith("M_"):
            continue
        if options[key] in (preset[key], base.get(key)):
            # As in a copy of base.yml.
            options.drop(key)
        else:
            options.restate(key, options[key])
