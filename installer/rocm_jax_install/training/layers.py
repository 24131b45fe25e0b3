"""MaxText's options as layers. Each option has the value of the highest layer that sets it."""

import enum
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.training import configs


class Layer(enum.IntEnum):
    """From the lowest to the highest. The first three are in the order in which MaxText applies them."""

    BASE = enum.auto()
    PRIMUS = enum.auto()
    PRESET = enum.auto()
    DEFAULT = enum.auto()
    # What the user's config and M_ variables set at an earlier launch, and what they set now.
    REMEMBERED_CONFIG = enum.auto()
    CONFIG = enum.auto()
    FLAG = enum.auto()
    # KEY=VALUE: of an earlier launch, then of this one.
    COMMAND_LINE = enum.auto()
    # Our copy, in place of the file that the user named.
    COPY = enum.auto()


INHERITED = (Layer.BASE, Layer.PRIMUS, Layer.PRESET)
USERS = (Layer.REMEMBERED_CONFIG, Layer.CONFIG, Layer.COMMAND_LINE)


@dataclass(frozen=True)
class Choice:
    value: object
    layer: Layer
    source: str
    # Whether it goes on MaxText's command line. If not, MaxText reads it from its source.
    is_passed: bool

    @property
    def parsed(self) -> Any:
        if self.is_passed and isinstance(self.value, str):
            return configs.parse_value(self.value)
        return self.value


class Options(Mapping[str, Any]):
    """The order in which layers are added does not matter. Within a layer, the later value wins."""

    def __init__(self) -> None:
        self._layers: dict[Layer, dict[str, Choice]] = {layer: {} for layer in Layer}
        self.choices = ChainMap(*reversed(self._layers.values()))

    def __getitem__(self, key: str) -> Any:
        return self.choices[key].parsed

    def __iter__(self) -> Iterator[str]:
        return iter(self.choices)

    def __len__(self) -> int:
        return len(self.choices)

    def add(self, layer: Layer, source: str, values: Mapping[str, object]) -> None:
        is_passed = layer not in (*INHERITED, Layer.CONFIG)
        self._layers[layer] |= {key: Choice(each, layer, source, is_passed) for key, each in values.items()}

    def restate(self, key: str, value: object) -> None:
        """Pass this value on the command line, in the name of whoever chose the option."""
        choice = self.choices[key]
        self._layers[choice.layer][key] = Choice(value, choice.layer, choice.source, is_passed=True)

    def drop(self, key: str) -> None:
        """Take back the winning choice, so that the next lower one holds."""
        del self._layers[self.choices[key].layer][key]

    def within(self, *layers: Layer) -> dict[str, Choice]:
        """As if there were no other layers."""
        return {key: choice for layer in sorted(layers) for key, choice in self._layers[layer].items()}

    def is_from(self, key: str, *layers: Layer) -> bool:
        return key in self.choices and self.choices[key].layer in layers

    def shown(self) -> dict[str, Choice]:
        """All but the hundreds that are inherited, from the lowest layer to the highest."""
        return {
            key: choice
            for layer, choices in self._layers.items()
            for key, choice in choices.items()
            if layer not in INHERITED and self.choices[key] is choice
        }

    def passed(self) -> dict[str, object]:
        return {key: choice.value for key, choice in self.shown().items() if choice.is_passed}

    def replaced_by_flags(self) -> list[str]:
        """A sentence for each flag that overrules the user's config."""
        lost: dict[str, list[str]] = {}
        for key, own in self._layers[Layer.CONFIG].items():
            if self.is_from(key, Layer.FLAG) and self[key] != own.value:
                lost.setdefault(self.choices[key].source, []).append(
                    f"{key}: {own.value} ({Path(own.source).name})"
                )
        return [f"Replaced because of {flag}: {', '.join(values)}." for flag, values in lost.items()]
