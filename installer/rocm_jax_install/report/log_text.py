"""What a report takes from a log besides steps: settings, checkpoint times, errors, and its two ends."""

import collections
import re

from rocm_jax_install.base import console
from rocm_jax_install.report import sweeps
from rocm_jax_install.report.rules import ErrorPatterns

_HEAD_LINES, _TAIL_LINES, _LINE_LENGTH = 300, 1200, 500
_SETTINGS = (
    re.compile(
        r"Config param (model_name|per_device_batch_size|max_target_length|quantization|dtype)"
        r": ?([^\s\x1b]{0,100})"
    ),
    re.compile(r"System Information: (Jax Version|Jaxlib Version): ([^\s\x1b]{1,100})"),
    re.compile(r"(Num_devices): (\d{1,9})"),
)
_SAVED = re.compile(r"inished save in *(\d+(?:\.\d+)?) *second")
_LOADED = re.compile(r"/jax/orbax/read\b.{0,400}?time elapsed: *(\d+(?:\.\d+)?) *s")


class LogText:
    """Give it a log in blocks of whole lines."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.save_seconds: float | None = None
        self.load_seconds: float | None = None
        # The first line that matches an error pattern.
        self.error: str | None = None
        self._head: list[str] = []
        # The last block may be a single line, and the one before it short.
        self._latest_blocks: collections.deque[str] = collections.deque(maxlen=3)
        self._is_whole = True

    def add(self, block: str, patterns: ErrorPatterns | None = None) -> None:
        for pattern in _SETTINGS:
            self.settings.update(pattern.findall(block))
        if saves := _SAVED.findall(block):
            self.save_seconds = float(saves[-1])
        if loads := _LOADED.findall(block):
            self.load_seconds = max(self.load_seconds or 0.0, *map(float, loads))
        if patterns and not self.error:
            self.error = patterns.search(block)
        if room := _HEAD_LINES - len(self._head):
            *first, block = block.split("\n", room)
            self._head += map(shortened, first)
        if len(self._latest_blocks) == self._latest_blocks.maxlen:
            self._is_whole = False
        self._latest_blocks.append(block)

    def excerpt(self) -> str:
        """The whole of a short log, or the two ends of a long one, without secrets."""
        lines = "".join(self._latest_blocks).split("\n")[:-1]
        gap = [] if self._is_whole and len(lines) <= _TAIL_LINES else ["[... lines left out ...]"]
        return "\n".join([*self._head, *gap, *map(shortened, lines[-_TAIL_LINES:])])

    @property
    def shape(self) -> sweeps.Shape:
        batch_size = sweeps.positive_number(self.settings.get("per_device_batch_size"))
        return sweeps.Shape(batch_size, self._precision(), self._whole_number("max_target_length"))

    @property
    def devices(self) -> int | None:
        return self._whole_number("Num_devices")

    @property
    def versions(self) -> dict[str, str]:
        names = {"jax": "Jax Version", "jaxlib": "Jaxlib Version"}
        return {name: self.settings[key] for name, key in names.items() if key in self.settings}

    def _precision(self) -> str | None:
        if "quantization" not in self.settings:
            return None
        quantization = self.settings["quantization"].lower()
        if "fp8" in quantization:
            return "fp8"
        is_unquantized = quantization.rpartition(".")[2] in ("", "none")
        if is_unquantized and "bfloat16" in self.settings.get("dtype", "bfloat16").lower():
            return "bf16"
        return None

    def _whole_number(self, name: str) -> int | None:
        value = sweeps.positive_number(self.settings.get(name))
        return value if isinstance(value, int) else None


def shortened(line: str) -> str:
    # Secrets go first: half of one would no longer be recognised.
    plain = console.plain(line[: 4 * _LINE_LENGTH])
    return plain if len(plain) <= _LINE_LENGTH else f"{plain[:_LINE_LENGTH]} [...]"
