"""What a report takes from a log besides steps: settings, checkpoint times, errors, and its two ends."""

import collections
import re

from rocm_jax_install.base import console
from rocm_jax_install.logs.search import TextSearch
from rocm_jax_install.report import sweeps
from rocm_jax_install.report.rules import ErrorPatterns

_HEAD_LINES, _TAIL_LINES, _LINE_LENGTH = 300, 1200, 500
# By the text that each starts with, which is far quicker to look for. Each finds a name and a value.
_FACTS = {
    start: re.compile(start + rest)
    for start, rest in {
        b"Config param ": rb"(model_name|per_device_batch_size|max_target_length|quantization|dtype)"
        rb": ?([^\s\x1b]{0,100})",
        b"System Information: ": rb"(Jax Version|Jaxlib Version): ([^\s\x1b]{1,100})",
        b"Num_": rb"(devices): (\d{1,9})",
        # MaxText's GB are GiB. From 0.2.5 it prints the evaluation's step too, after "[eval] ".
        b"Total ": rb"(?<!\[eval\] Total )(?:estimated )?(memory) size: (\d{1,9}\.\d) GB",
        b"Using ": rb"\(GB\) [\d.]{1,12} (/) (\d{1,9}(?:\.\d+)?) \([\d.]{1,12}%\) on ",
        b"inished ": rb"(save) in *(\d+(?:\.\d+)?) *second",
        b"/jax/orbax/": rb"(read)\b.{0,400}?time elapsed: *(\d+(?:\.\d+)?) *s",
    }.items()
}


class LogText:
    """Give it a log in blocks of whole lines."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.save_seconds: float | None = None
        self.load_seconds: float | None = None
        # On each device: the step as it was compiled there, and all that JAX had.
        self.step_gib: float | None = None
        self.allowed_gib: float | None = None
        # The first line that matches an error pattern.
        self.error: str | None = None
        self._search = TextSearch(_FACTS)
        self._head: list[str] = []
        # The last block may be a single line, and the one before it short.
        self._latest_blocks: collections.deque[bytes] = collections.deque(maxlen=3)
        self._is_whole = True

    def add(self, block: bytes, patterns: ErrorPatterns | None = None) -> None:
        for start, offset in self._search.first_offsets(block).items():
            for name, value in _FACTS[start].findall(block, offset):
                self._note(name.decode(), value.decode(errors="replace"))
        if patterns and not self.error:
            self.error = patterns.search(block)
        if room := _HEAD_LINES - len(self._head):
            *first, block = block.split(b"\n", room)
            self._head += (shortened(line.decode()) for line in first)
        if len(self._latest_blocks) == self._latest_blocks.maxlen:
            self._is_whole = False
        self._latest_blocks.append(block)

    def excerpt(self) -> str:
        """The whole of a short log, or the two ends of a long one, without secrets."""
        lines = b"".join(self._latest_blocks).decode().split("\n")[:-1]
        gap = [] if self._is_whole and len(lines) <= _TAIL_LINES else ["[... lines left out ...]"]
        return "\n".join([*self._head, *gap, *map(shortened, lines[-_TAIL_LINES:])])

    @property
    def shape(self) -> sweeps.Shape:
        batch_size = sweeps.positive_number(self.settings.get("per_device_batch_size"))
        return sweeps.Shape(batch_size, self._precision(), self._whole_number("max_target_length"))

    @property
    def devices(self) -> int | None:
        return self._whole_number("devices")

    @property
    def versions(self) -> dict[str, str]:
        names = {"jax": "Jax Version", "jaxlib": "Jaxlib Version"}
        return {name: self.settings[key] for name, key in names.items() if key in self.settings}

    def _note(self, name: str, value: str) -> None:
        if name == "save":
            self.save_seconds = float(value)
        elif name == "memory":
            self.step_gib = float(value)
        elif name == "/":
            self.allowed_gib = float(value)
        elif name == "read":
            self.load_seconds = max(self.load_seconds or 0.0, float(value))
        else:
            self.settings[name] = value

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
