"""A model's config and tensors as transformers would load them: from a folder, the Hub or a run."""

import fnmatch
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rocm_jax_install.base.errors import BadInput

from . import model_config, tensors
from .checkpoint import Checkpoint
from .families import Rule, lora_targets, rules_for
from .hub import Repository
from .model_config import CONFIG, Table
from .readers import one_line, refuse_lfs_pointer

Named = Iterator[tuple[str, Any]]
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
LICENCES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, "adapter_config.json", tensors.INDEX, *TOKENIZER_FILES, *LICENCES)
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_TYPES = ("F32", "BF16", "F16")


def matching(names: Any, patterns: tuple[str, ...]) -> list[str]:
    return sorted(name for name in names if any(fnmatch.fnmatchcase(name, each) for each in patterns))


class Published:
    """A model's folder. Of one on the Hub, the weights are fetched only when they are needed."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        self.title, self._repository = source["title"], None
        self.commit: str | None = None
        self.warnings: list[str] = []
        if "hub" in source:
            self._repository = Repository(source["hub"], "model", source.get("commit"), None)
            self.commit, self.warnings = self._repository.commit, self._repository.warnings
            names = [name for name in self._repository.sizes if "/" not in name]
            fetched = list(self._repository.fetch_all(matching(names, _SMALL_FILES)))
            if not fetched:
                raise BadInput(f"{self.title} has no {CONFIG}, so it is no model for transformers")
            self.folder = Path(fetched[0]).parent
            self._repository.keep_for_offline_use(Path(fetched[0]).name)
        else:
            self.folder = Path(source["folder"])
            names = [path.name for path in self.folder.iterdir() if path.is_file()]
        self.config = model_config.read(self.folder, self.title)
        self.options = model_config.options_of(self.config, self.title)
        self.tokenizer: str | None = str(self.folder) if matching(names, TOKENIZER_FILES) else None
        if not {tensors.WHOLE, tensors.INDEX} & set(names):
            self._refuse_other_weights(names)
        try:
            self._weight_files = tensors.files_in(self.folder)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise BadInput(f"{self.title}: {tensors.INDEX} is damaged: {one_line(error)}") from None
        if missing := sorted(set(self._weight_files) - set(names)):
            raise BadInput(f"{self.title} lacks {missing[0]}, which {tensors.INDEX} names")
        self.files = [*matching(names, _SMALL_FILES), *self._weight_files]

    def _refuse_other_weights(self, names: list[str]) -> None:
        if pickles := matching(names, _PICKLES):
            raise BadInput(
                f"{self.title} has its weights only as a pickle, {pickles[0]}, which can run code when read",
                hint="If you trust it, load it with transformers: save_pretrained then writes safetensors.",
            )
        raise BadInput(f"{self.title} has no weights: neither {tensors.WHOLE} nor {tensors.INDEX}")

    def open(self) -> tensors.Tensors:
        """Refuses tensors that are not exactly those that the config calls for."""
        if self._repository:
            list(self._repository.fetch_all(self._weight_files))
        for name in self._weight_files:
            refuse_lfs_pointer(str(self.folder / name), f"{self.title}: {name}")
        try:
            found = tensors.Tensors(self.folder)
        except ValueError as error:
            raise BadInput(
                f"Cannot read {one_line(error)}", hint="It may be cut short. Fetch it again."
            ) from None
        needed = {name: rule.their_shape for rule in rules_for(self.options) for _, name in rule.tensors()}
        for name in sorted(needed.keys() & found.types.keys()):
            if found.types[name] not in _TYPES:
                raise BadInput(f"{self.title} has quantised weights: {name} is {found.types[name]}")
        for name, shape in needed.items():
            if found.shapes.get(name) != shape:
                has = f"it is {list(found.shapes[name])}" if name in found.shapes else "there is none"
                raise BadInput(f"{self.title}: {CONFIG} calls for {name} of {list(shape)}, and {has}")
        for name in sorted(found.shapes.keys() - needed.keys()):
            is_twin = name == "lm_head.weight" and np.array_equal(
                found.read(name), found.read("model.embed_tokens.weight")
            )
            # Old files hold RoPE's frequencies, which transformers ignores too.
            if not is_twin and not name.endswith("rotary_emb.inv_freq"):
                raise BadInput(f"{self.title} has {name}, for which its {CONFIG} has no place")
        return found

    def tensors(self, _scratch: Path) -> Named:
        found = self.open()
        return ((name, found.read(name)) for rule in rules_for(self.options) for _, name in rule.tensors())


class Trained:
    """A run's weights at one of its checkpoints."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        self.title, self.lora, self.tokenizer = source["title"], source["lora"], source["tokenizer"]
        self.commit, self.warnings = None, list[str]()
        self.base = Published({"title": self.title, "folder": source["base"]}) if source["base"] else None
        if self.base:
            self.table = model_config.read_json(self.base.folder / CONFIG)
        else:
            self.table = model_config.config_of(source["options"], self.title)
        self.config = model_config.parse(self.table, self.title)
        self.options = model_config.options_of(self.config, self.title)
        self._checkpoint = Checkpoint(Path(source["checkpoint"]), source["options"]["param_scan_axis"])
        self._adapted = (
            [rule for name in self.lora["targets"] for rule in lora_targets(self.options)[name]]
            if self.lora
            else []
        )
        expected = {rule.ours for rule in rules_for(self.options)}
        if self.lora:
            expected = {_adapter(rule, side) for rule in self._adapted for side in "ab"}
        if odd := sorted(self._checkpoint.names ^ expected):
            verb = "lacks" if odd[0] in expected else "has"
            raise BadInput(
                f"{self.title} is not a model that transformers has: its checkpoint {verb} {odd[0]}"
            )

    def _adapters(self, rule: Rule) -> Iterator[tuple[str, Any, Any]]:
        """PEFT's A and B for each of the rule's tensors."""
        a, b = (self._checkpoint.small(_adapter(rule, side)) for side in "ab")
        narrow = (self.lora["rank"],)
        for place, name in rule.tensors():
            first = Rule("", "", narrow, rule.inputs).from_maxtext(a[place])
            yield name, first, replace(rule, inputs=narrow, scale=1.0).from_maxtext(b[place])

    def adapter_tensors(self) -> Named:
        for rule in self._adapted:
            for name, a, b in self._adapters(rule):
                layer = f"base_model.model.{name.removesuffix('.weight')}"
                yield from ((f"{layer}.lora_A.weight", a), (f"{layer}.lora_B.weight", b))

    def tensors(self, scratch: Path) -> Named:
        base = self.base.open() if self.base else None
        for rule in rules_for(self.options):
            names = (name for _, name in rule.tensors())
            if base and rule in self._adapted:
                scale = self.lora["alpha"] / self.lora["rank"]
                for name, a, b in self._adapters(rule):
                    yield name, base.read(name).astype(np.float32) + (b * scale) @ a
            elif base and self.lora:
                yield from ((name, base.read(name)) for name in names)
            else:
                for name, array in zip(names, self._checkpoint.arrays(rule, scratch), strict=True):
                    if base and rule.scale != 1:
                        # Scaling rounds, so only the change is scaled back.
                        start = base.read(name)
                        change = array.astype(np.float32) - rule.to_maxtext(start).astype(array.dtype)
                        yield name, start + rule.from_maxtext(change)
                    else:
                        yield name, rule.from_maxtext(array)


def _adapter(rule: Rule, side: str) -> str:
    return rule.ours.replace("/kernel", f"/lora_{side}")


def parameters(rules: list[Rule]) -> int:
    return sum(math.prod(rule.stack + rule.their_shape) for rule in rules)


def open_model(source: Mapping[str, Any]) -> Published | Trained:
    """`source` is what `model_source.locate` found."""
    return Trained(source) if "checkpoint" in source else Published(source)


def describe(model: Published | Trained) -> Table:
    """What the launcher needs to plan a run."""
    targets = lora_targets(model.options).items()
    return {
        "options": model.options,
        "rope_scaling": model_config.rope_scaling(model.config),
        "context": model.config.max_position_embeddings,
        "window": getattr(model.config, "sliding_window", None),
        "parameters": parameters(rules_for(model.options)),
        # The parameters that each target adds with each unit of the rank.
        "lora_targets": {
            name: sum(math.prod(rule.stack) * sum(rule.their_shape) for rule in rules)
            for name, rules in targets
        },
        "commit": model.commit,
    }
