"""LoRA in MaxText's trainer, as PEFT computes it: `lora_a` and `lora_b` beside the kernel of a linear layer.

The model's own weights get no gradient and no optimiser state, and are left out of checkpoints.
"""

import importlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .families import Options, lora_targets, rules_for
from .patches import CHECKPOINTING, name_of, wrap, wrap_optimizer

jax: Any = importlib.import_module("jax")
nnx: Any = importlib.import_module("flax.nnx")
_MODELS = "maxtext.models.models"


def _without(tree: Any, names: Collection[str], path: tuple[object, ...] = ()) -> Any:
    """A tree of weights, or a whole state in Linen's or NNX's form, without those weights."""
    if isinstance(tree, nnx.State):
        return nnx.State(_without(tree.raw_mapping, names, path))
    if not isinstance(tree, Mapping):
        return tree if path else tree.replace(params=_without(tree.params, names))
    kept = {
        key: _without(each, names, (*path, key))
        for key, each in tree.items()
        if name_of((*path, key)) not in names
    }
    return {key: each for key, each in kept.items() if not isinstance(each, dict) or each}


def _laid_over(part: Any, whole: Any, otherwise: Callable[[Any], Any]) -> Any:
    found = dict(jax.tree.leaves_with_path(part))
    return jax.tree.map_with_path(lambda path, leaf: found[path] if path in found else otherwise(leaf), whole)


class _Adapters:
    def __init__(self, options: Options, lora: Mapping[str, Any]) -> None:
        self._rank, self._dropout = lora["rank"], lora["dropout"]
        rules = [rule for name in lora["targets"] for rule in lora_targets(options)[name]]
        # By the attribute that holds the layer.
        self._scales = {rule.ours.split("/")[-2]: rule.scale * lora["alpha"] / self._rank for rule in rules}
        self._frozen = {rule.ours for rule in rules_for(options)}
        # These two are about the model's call that is being traced.
        self._is_training = False
        self._used: set[str] = set()

    def attach(self, call: Callable[[], Any], given: Mapping[str, Any]) -> None:
        call()
        for name in self._scales:
            if (layer := getattr(given["self"], name, None)) is None:
                continue
            inputs, outputs, axes = layer.in_features_shape, layer.out_features_shape, layer.kernel_axes
            bound = math.prod(inputs) ** -0.5
            a = jax.random.uniform(given["rngs"].params(), (*inputs, self._rank), "float32", -bound, bound)
            b = jax.numpy.zeros((self._rank, *outputs), "float32")
            layer.lora_a = nnx.Param(a, sharding=(*axes[: len(inputs)], None))
            layer.lora_b = nnx.Param(b, sharding=(None, *axes[len(inputs) :]))
            layer.lora_name = name

    def add(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        layer, output = given["self"], call()
        if not hasattr(layer, "lora_name"):
            return output
        self._used.add(layer.lora_name)
        inputs, a, b = given["inputs"].astype(layer.dtype), layer.lora_a[...], layer.lora_b[...]
        if self._is_training and self._dropout:
            inputs = self._drop(inputs, a)
        if bounds := given.get("slice_bounds"):
            b = b[..., slice(*bounds)]
        narrow = jax.numpy.tensordot(inputs, a.astype(layer.dtype), a.ndim - 1)
        return output + jax.numpy.tensordot(narrow * self._scales[layer.lora_name], b.astype(layer.dtype), 1)

    def _drop(self, inputs: Any, a: Any) -> Any:
        """The adapter's bits are the seed: another for each layer and step, and the same after resuming."""
        seed = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(a), "uint32").sum()
        kept = jax.random.bernoulli(
            jax.random.key(seed, impl="threefry2x32"), 1 - self._dropout, inputs.shape
        )
        return jax.numpy.where(kept, inputs / (1 - self._dropout), 0)

    def _freeze(self, weights: Any) -> Any:
        def freeze(path: Sequence[Any], leaf: Any) -> Any:
            return jax.lax.stop_gradient(leaf) if name_of(path) in self._frozen else leaf

        return jax.tree.map_with_path(freeze, weights)

    def _trace(self, is_training: bool, call: Callable[[], Any]) -> Any:
        self._is_training = is_training
        result = call()
        if unused := self._scales.keys() - self._used:
            raise ValueError(f"This MaxText goes round its layer `{min(unused)}`, so LoRA cannot adapt it")
        return result

    def call_linen(self, call: Any, given: Mapping[str, Any]) -> Any:
        model, weights, *rest = call.args
        is_training = given["kwargs"].get("enable_dropout", True)
        return self._trace(
            is_training, lambda: call.func(model, self._freeze(weights), *rest, **call.keywords)
        )

    def call_nnx(self, call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        nnx.update(given["self"], self._freeze(nnx.state(given["self"], nnx.Param)))
        return self._trace(given["enable_dropout"], call)

    def start_optimizer(self, optimizer: Any, weights: Any) -> Any:
        return optimizer.init(_without(weights, self._frozen))

    def update(self, optimizer: Any, gradients: Any, state: Any, weights: Any, **extra: Any) -> Any:
        own, weights = _without(gradients, self._frozen), _without(weights, self._frozen)
        updates, state = optimizer.update(own, state, weights, **extra)
        return _laid_over(updates, gradients, jax.numpy.zeros_like), state

    def save(self, call: Any, given: Mapping[str, Any]) -> Any:
        return call.func(**{**given, "state": _without(given["state"], self._frozen)})

    def restore(self, call: Any, given: Mapping[str, Any]) -> Any:
        whole = given["abstract_unboxed_pre_state"]
        restored, weights = call.func(
            **{**given, "abstract_unboxed_pre_state": _without(whole, self._frozen)}
        )
        # An NNX state is laid over the whole by MaxText itself.
        if restored and not isinstance(whole, Mapping):
            restored = {"items": _laid_over(restored["items"], whole, lambda leaf: leaf)}
        return restored, weights


def apply(options: Options, lora: Mapping[str, Any]) -> None:
    adapters = _Adapters(options, lora)
    wrap("maxtext.layers.attentions", "Attention.__init__", "rngs", adapters.attach)
    wrap("maxtext.layers.linears", "MlpBlock.__init__", "rngs", adapters.attach)
    wrap("maxtext.layers.linears", "DenseGeneral.__call__", "inputs", adapters.add)
    wrap(_MODELS, "Transformer.__call__", "enable_dropout", adapters.call_nnx)
    if hasattr(importlib.import_module(_MODELS), "TransformerLinenPure"):
        wrap(_MODELS, "TransformerLinenPure.apply", "kwargs", adapters.call_linen)
    wrap_optimizer(adapters.start_optimizer, adapters.update)
    wrap(CHECKPOINTING, "save_checkpoint", "state", adapters.save)
    wrap(CHECKPOINTING, "load_state_if_possible", "abstract_unboxed_pre_state", adapters.restore)
