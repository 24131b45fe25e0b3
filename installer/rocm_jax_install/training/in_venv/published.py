"""Starts MaxText's trainer from the Hugging Face model in the run's folder, which it converts as it reads."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from . import lora
from .families import Rule, rules_for
from .patches import CHECKPOINTING, log, name_of, wrap, wrap_optimizer
from .tensors import Tensors

# Reading and transposing both let go of the interpreter's lock.
_READERS = 16
_WEIGHTS = ("kernel", "bias", "embedding")


def stacked(rule: Rule, read: Callable[[str], Any], dtype: Any, scan_axis: int) -> Any:
    """The rule's whole array, as MaxText holds it."""
    array = np.empty(rule.stack + rule.inputs + rule.outputs, dtype)

    def fill(tensor: tuple[tuple[int, ...], str]) -> None:
        place, name = tensor
        array[place] = rule.to_maxtext(read(name))

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(fill, rule.tensors()))
    return np.moveaxis(array, 0, scan_axis) if rule.layers else array


def with_weights(state: Any, rules: Sequence[Rule], weights_for: Callable[[Rule, Any], Any]) -> Any:
    """Replaces each of the model's weights, and fails if one would stay random."""
    left = {rule.ours: rule for rule in rules}

    def replace(path: Sequence[Any], leaf: Any) -> Any:
        name = name_of(path)
        if name not in left:
            if name.startswith("decoder/") and name.endswith(_WEIGHTS):
                raise ValueError(f"This MaxText's model has {name}, and the published one does not")
            return leaf
        weights = weights_for(left.pop(name), leaf)
        if weights.shape != leaf.shape:
            raise ValueError(f"This MaxText's {name} is {leaf.shape}, not {weights.shape}")
        return weights

    state = importlib.import_module("jax").tree.map_with_path(replace, state)
    if left:
        raise ValueError(f"This MaxText's model has no {next(iter(left))}")
    return state


def scale_rope(scaling: Mapping[str, float]) -> None:
    """MaxText has Llama 3.1's figures in its code, and Llama 3.2 has others."""

    def scaled(_call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        frequency, low, high = given["freq"], scaling["low_freq_factor"], scaling["high_freq_factor"]
        turns = scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clip(0, 1)
        return frequency * (kept + (1 - kept) / scaling["factor"])

    wrap("maxtext.layers.embeddings", "LLaMARotaryEmbedding._apply_scaling_factor", "freq", scaled)


def _slow_down_queries(rules: Sequence[Rule]) -> None:
    """Adam's steps do not shrink with the weights. MaxText's queries would learn √head_dim times too fast."""
    jax, scales = importlib.import_module("jax"), {rule.ours: rule.scale for rule in rules}

    def update(optimizer: Any, *arguments: Any, **extra: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(*arguments, **extra)
        return jax.tree.map_with_path(lambda path, each: each * scales.get(name_of(path), 1), updates), state

    wrap_optimizer(lambda optimizer, weights: optimizer.init(weights), update)


def change_model(base: Mapping[str, Any]) -> None:
    """All that changes the training step."""
    if base["rope_scaling"]:
        scale_rope(base["rope_scaling"])
    if base["lora"]:
        lora.apply(base["options"], base["lora"])
    else:
        _slow_down_queries(rules_for(base["options"]))


def apply(base: Mapping[str, Any], folder: str) -> None:
    change_model(base)
    jax, was_restored = importlib.import_module("jax"), False

    def note(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        nonlocal was_restored
        restored, weights = call()
        was_restored = bool(restored)
        return restored, weights

    def load(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        state, *rest = call()
        if was_restored and not base["lora"]:
            return state, *rest
        tensors = Tensors(Path(folder))

        def on_devices(rule: Rule, leaf: Any) -> Any:
            log(f"Reading {rule.ours} from {folder}")
            array = stacked(rule, tensors.read, leaf.dtype, given["config"].param_scan_axis)
            sharding = leaf.sharding
            if isinstance(leaf, jax.Array):
                leaf.delete()
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return with_weights(state, rules_for(base["options"]), on_devices), *rest

    wrap(CHECKPOINTING, "load_state_if_possible", "", note)
    wrap("maxtext.utils.maxtext_utils", "setup_initial_state", "config", load)
