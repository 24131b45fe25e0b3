"""Compares MaxText's logits with the reference's, on a part of the user's model that fits any machine.

The part has the first and the last layer with all of their attention, and the start of each feed-forward
layer, of the experts and of the vocabulary. So it meets every rule and every option of the conversion.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import model_config, published, reference, validate
from .families import rules_for
from .model_config import Table
from .tensors import Tensors

_LARGEST = {
    "base_num_decoder_layers": 2,
    "first_num_dense_layers": 1,
    "base_mlp_dim": 256,
    "base_moe_mlp_dim": 256,
    "vocab_size": 512,
}
_SEQUENCES, _LENGTH = 9, 16
# Between two positions. RoPE's scaling shows only over a long distance.
_STRIDE = 67
# Every second embedding shrinks by this, to where the norm's epsilon matters.
_QUIET = 2.0**-6
_ON_THE_CPU: Table = {
    "run_name": "proof",
    "base_output_directory": "/folder",
    "jax_cache_dir": "",
    "hardware": "cpu",
    "enable_checkpointing": False,
    "override_model_config": True,
    "attention": "dot_product",
    "dtype": "float32",
    "per_device_batch_size": 1,
    "max_target_length": 64,
    "megablox": False,
    "sparse_matmul": False,
}


def warm_up() -> None:
    validate.warm_up()
    importlib.import_module("maxtext.models.models")


def maxtext_model(options: Mapping[str, Any], rope_scaling: Table | None) -> Callable[..., Any]:
    """A function from MaxText's arrays by name, ids and positions to its logits."""
    jax, nnx = importlib.import_module("jax"), importlib.import_module("flax.nnx")
    pyconfig = validate.warm_up()
    base = str(Path(pyconfig.__file__).with_name("base.yml"))
    config = pyconfig.initialize(["", base], **_ON_THE_CPU, **options)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], [1] * len(config.mesh_axes)), config.mesh_axes)
    transformer = importlib.import_module("maxtext.models.models").Transformer
    if rope_scaling:
        published.scale_rope(rope_scaling)

    def logits(arrays: Mapping[str, Any], ids: Any, positions: Any) -> Any:
        with importlib.import_module("flax.linen").logical_axis_rules(config.logical_axis_rules):
            model = transformer(config, mesh, quant=None, rngs=nnx.Rngs(params=0, dropout=0, aqt=0))
            random = nnx.state(model, nnx.Param)
            nnx.update(
                model, published.with_weights(random, rules_for(options), lambda rule, _: arrays[rule.ours])
            )
            return model(ids, positions, jax.numpy.ones_like(ids), enable_dropout=False)

    compiled = jax.jit(logits)
    return lambda *arguments: np.asarray(compiled(*arguments))


def arrays_of(options: Mapping[str, Any], read: Callable[[str], Any]) -> dict[str, Any]:
    return {rule.ours: published.stacked(rule, read, np.float32, 1) for rule in rules_for(options)}


def _part(folder: Path, options: Table) -> tuple[Any, Table, Callable[[str], Any]]:
    """Its config, its options, and its tensors."""
    config, tensors = model_config.read(folder, str(folder)), Tensors(folder)
    last = config.num_hidden_layers - 1
    largest = {**_LARGEST, "num_experts": options.get("num_experts_per_tok", 0) + 2}
    for option, key in model_config.FAMILIES[config.model_type].keys.items():
        if option in largest:
            options = {**options, option: min(options[option], largest[option])}
            setattr(config, key, min(getattr(config, key), largest[option]))
    shapes = {name: rule.their_shape for rule in rules_for(options) for _, name in rule.tensors()}

    @functools.cache
    def read(name: str) -> Any:
        whole = tensors.read(name.replace("layers.1.", f"layers.{last}."))
        tensor = whole[tuple(map(slice, shapes[name]))].astype(np.float32)
        if "embed_tokens" in name:
            tensor[::2] *= _QUIET
            # MaxText rounds a tied head to bfloat16.
            return tensor.astype("bfloat16").astype(np.float32)
        return tensor

    return config, options, read


def answer(request: Table) -> Table:
    """The error is the largest of a sequence, as a share of the logits' spread.

    It is that of the median sequence: a mistake spoils all, and a near tie between two experts only one.
    """
    config, options, read = _part(Path(request["folder"]), request["options"])
    length = min(_LENGTH, getattr(config, "sliding_window", None) or _LENGTH)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(_SEQUENCES, length))
    positions: Any = np.arange(length) * min(_STRIDE, max(1, config.max_position_embeddings // length))
    model = reference.Model(config, read)
    expected = np.stack([model.logits(model.hidden(each, positions, {})) for each in ids])
    maxtext = maxtext_model(options, request["rope_scaling"])
    found = maxtext(arrays_of(options, read), ids, np.broadcast_to(positions, ids.shape))
    return {"error": float(np.median(np.abs(found - expected).max((1, 2))) / (expected.std() or 1))}
